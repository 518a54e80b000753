import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")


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
    from jaxmm.config import DEFAULT_MODEL
    from jaxmm.folder import ModelFolder

    try:
        ModelFolder(DEFAULT_MODEL)
    except ModelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub is out of reach: {error}")
    return DEFAULT_MODEL
