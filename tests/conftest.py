import gc
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Compiling is most of the suite's time, and this spares a third. XLA's own passes still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on other workers' cores
# Without bytecode, each process that a test starts would compile jaxmm's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # which would replace jaxmm's own on the CPU

# The workers share it, and it outlives the run. It is never the user's own cache.
os.environ["JAXMM_CACHE_DIR"] = str(Path(__file__).parent.parent / ".tests_cache")
# These folders' files are all short. They run last, so that the workers end together.
SHORT_FOLDERS = ("chat", "intake", "loading", "media", "scheduler")


def pytest_configure():
    import jax

    jax.config.update("jax_num_cpu_devices", 4)  # for tensor parallelism; commands see to their own
    gc.set_threshold(20_000)  # at the usual 700, collecting takes a twentieth of the suite's time


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name in SHORT_FOLDERS)
    gc.freeze()  # what has been imported stays, so no collection need walk it


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their objects as leaked


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    """An empty disk cache for a module that patches traced code, or that must see XLA compile.

    The shared cache's key covers the source files, and cannot see a patch.
    """
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_mosaic_interpreter():
    """It calls back at every access, and would spend most of its time making JAX arrays."""
    import numpy as np

    def to_host(x):
        return x.item() if x.shape == () and x.dtype == np.int32 else np.array(x)

    def on_numpy(*args, callback, **_):
        results = callback(*map(to_host, args))
        return [np.asarray(x, np.int32 if type(x) is int else None) for x in results]

    with patch("jax._src.callback.io_callback_impl", on_numpy):
        yield


@pytest.fixture(scope="session")
def tiny_llm():
    from jaxmm import LLM
    from tests.support import SMALL, TINY

    with LLM(TINY, **SMALL) as llm:
        yield llm


def within_reach(model):
    """A published model's name, once it is known to be within reach."""
    from jaxmm import ModelError
    from jaxmm.model_files.folder import ModelFolder

    try:
        ModelFolder(model)
    except ModelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub is out of reach: {error}")
    return model


@pytest.fixture(scope="session")
def smolvlm():
    from jaxmm.options.settings import DEFAULT_MODEL

    return within_reach(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def granite_docling():
    return within_reach("ibm-granite/granite-docling-258M")


@pytest.fixture(scope="session")
def chromium():
    from selenium import webdriver

    driver = shutil.which("chromedriver")
    if not (driver or os.environ.get("CI")):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1100,800"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver or "chromedriver")) as chromium:
        yield chromium


@pytest.fixture(params=[1100, 390], ids=["desktop", "phone"])
def browser(request, chromium):
    """The run's one browser, at each width. It is left with no page that could poll a server."""
    screen = {"width": request.param, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield chromium
    chromium.get("about:blank")
