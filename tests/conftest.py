import os
from unittest.mock import patch

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Compiling is most of the suite's time, and this spares a third. XLA's own passes still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_configure():
    import jax

    jax.config.update("jax_num_cpu_devices", 4)  # for tensor parallelism; commands see to their own


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, worker_id):
    """One disk cache for the run, which its workers share, and never the user's."""
    base = tmp_path_factory.getbasetemp()
    os.environ["JAXMM_CACHE_DIR"] = str((base if worker_id == "master" else base.parent) / "cache")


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


@pytest.fixture(scope="session")
def smolvlm():
    """The published model's name, once it is known to be within reach."""
    from jaxmm import ModelError
    from jaxmm.model_files.folder import ModelFolder
    from jaxmm.options.settings import DEFAULT_MODEL

    try:
        ModelFolder(DEFAULT_MODEL)
    except ModelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub is out of reach: {error}")
    return DEFAULT_MODEL
