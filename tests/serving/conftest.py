import json

import httpx
import openai
import pytest

from tests.support import SMALL, TINY, flags_of, serving, tiny_copy

KEY = "sesame"
OTHER_KEY = "swordfish"
SCRIPTED = ("-m", "tests.serving.scripted")


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """The tiny model, with short replies and a template that can open a thought."""
    folder = tiny_copy(tmp_path_factory.mktemp("thinker"))
    template = (TINY / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template + "{{ '<think>\n' if enable_thinking }}")
    generation = {"eos_token_id": 256, "max_new_tokens": 24}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture(
    scope="session", params=[1, pytest.param(2, marks=pytest.mark.matrix)], ids="dp{}".format
)
def replicas(request):
    """A server with replicas must pass the tests of a lone one."""
    return request.param


@pytest.fixture(scope="session")
def server(thinker, replicas, tmp_path_factory):
    flags = [*flags_of(SMALL), "--served-model-name=tiny", "--api-key", KEY, OTHER_KEY]
    flags += [f"-dp={replicas}"]
    flags += ["--allowed-media-domains=127.0.0.1", f"--allowed-local-media-path={thinker}"]
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(log, thinker, *flags, program=SCRIPTED) as server:
        yield server
    assert "Traceback" not in log.read_text()


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def http(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as client:
        yield client
