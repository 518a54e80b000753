"""Tries the limits on grammars and decoders, with this process capped in memory and time."""

import io
import resource
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image

from jaxmm import JaxmmError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.media.decoders import Decoders
from jaxmm.media.picture import Picture
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.options.settings import DEFAULT_MODEL
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.matcher import Matcher

CAP_BYTES = 4 * 2**30
CAP_SECONDS = 60  # for each case


def report(name: str, case: Callable[[], str]) -> None:
    signal.alarm(CAP_SECONDS)
    began = time.monotonic()
    try:
        outcome = case()
    except JaxmmError as error:
        outcome = f"{type(error).__name__}: {error}"
    print(f"{name}: {time.monotonic() - began:.3f} s, {outcome}", flush=True)


def matcher(grammars: Grammars, schema: Any) -> Matcher:
    found = grammars.matcher(SamplingParams(structured_outputs={"json": schema}), Expectation())
    assert found is not None
    return found


def compile_schema(grammars: Grammars, schema: Any) -> str:
    found = matcher(grammars, schema)
    return f"{found.mask.cpu_seconds:.2f} s of CPU, {found._grammar.bytes >> 20} MiB"


def run_together(grammars: Grammars, schema: Any, token: int, queued: int, running: int) -> str:
    matchers = [matcher(grammars, schema) for _ in range(queued)]
    for each in matchers[:running]:
        each.consume_token(token)
    for each in matchers[:running]:
        each.compute_bitmask()
    return f"{matchers[0]._grammar.bytes >> 20} MiB"


def hold_different(grammars: Grammars, count: int) -> str:
    matchers = [matcher(grammars, {"const": number}) for number in range(count)]
    return f"{sum(each._grammar.bytes for each in matchers) >> 20} MiB counted"


def decode(data: bytes) -> str:
    return str(Picture(data, Decoders()).decode().size)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = ModelFolder(DEFAULT_MODEL)
    folder.fetch_tokenizer()
    tokenizer = Tokenizer.load(folder, Processors())
    grammars = Grammars(tokenizer, 0, list(tokenizer.stop_ids))
    schemas: dict[str, Any] = {"the first grammar": {"type": "null"}}
    schemas["a new grammar"] = {"type": "object"}
    schemas["the same again"] = {"type": "object"}
    for count in (4000, 30_000):
        properties = {f"p{i}": True for i in range(count)}
        schemas[f"{count} properties"] = {"properties": properties, "additionalProperties": False}
    for count in (15_000, 60_000):
        schemas[f"{count} required"] = {"required": [f"p{i}" for i in range(count)]}
    schemas["the refused one again"] = schemas["60000 required"]
    for name, schema in schemas.items():
        report(name, partial(compile_schema, grammars, schema))

    const = {"const": "x" * 102 * 1024}
    quote = tokenizer.backend.token_to_id('"')
    for running in (0, 32):
        case = partial(run_together, grammars, const, quote, 1024, running)
        report(f"1024 with a long const, {running} running", case)
    for count in (500, 5000):
        report(f"{count} different schemas", partial(hold_different, grammars, count))
    grammars.close()

    file = io.BytesIO()
    Image.new("RGB", (10_950, 10_950), "teal").save(file, "JPEG")
    report("120 million pixels", partial(decode, file.getvalue()))


if __name__ == "__main__":
    main()
