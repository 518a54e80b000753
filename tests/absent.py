"""Hides installed packages from a subprocess and its children, as on a machine that lacks them."""

import os

# The GPU machine lacks these, and jax-triton unless its wheel is taken along.
NOT_ON_THE_GPU_MACHINE = (
    "fastapi",
    "pydantic",
    "uvicorn",
    "llguidance",
    "pillow_heif",
    "av",
    "pypdf",
    "pypdfium2",
    "simplejpeg",
    "xlsxwriter",
)

_SITECUSTOMIZE = """
import sys
from importlib.machinery import PathFinder

class WithoutThem(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in {names!r}:  # a copy elsewhere on the path is still found
            path = [folder for folder in sys.path if not folder.endswith("site-packages")]
        return super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutThem
"""


def hide_packages(monkeypatch, folder, names, then=""):
    """Each new Python process runs the code in `then` too, as it starts."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(names=tuple(names)) + then)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
