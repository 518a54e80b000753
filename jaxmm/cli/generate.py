"""`jaxmm generate`: one question, answered as it is written."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmm.cli.options import with_engine_flags
from jaxmm.common.progress import console
from jaxmm.errors import SettingsError
from jaxmm.options.settings import DEFAULT_MODEL, Settings
from jaxmm.params import SamplingParams

# Steps this long already keep the device busy, and need about half of the usual programs.
_GPU_STEP_TOKENS = 640
_CPU_STEP_TOKENS = 80
_HUB_NAME = re.compile(r"[\w.-]+/[\w.]+-[\w.-]+")  # the hyphen tells it from a prompt like yes/no


@with_engine_flags
def generate(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[MODEL] PROMPT", help=f"MODEL defaults to {DEFAULT_MODEL}."),
    ],
    image: Annotated[list[str] | None, typer.Option(help="A file or URL. Repeat for more.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="Likewise, after the images.")] = None,
    audio: Annotated[list[str] | None, typer.Option(help="Likewise, after the videos.")] = None,
    file: Annotated[list[str] | None, typer.Option(help="A PDF, after those.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest answer. Default: up to the context limit.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    top_p: Annotated[float | None, typer.Option(help="Keep this much probability.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep this many tokens.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Ask about media. The plan goes to standard error, and the answer to standard output."""
    if len(words) > 2:
        raise typer.BadParameter("give an optional MODEL and one PROMPT, in quotes.")
    if len(words) == 1 and _looks_like_a_model(words[0]):
        raise typer.BadParameter(
            f"{words[0]} looks like a model, so give a PROMPT after it. If it is your prompt, "
            "give a MODEL before it."
        )
    if "lora_modules" in settings:
        raise SettingsError("One prompt cannot choose among --lora-modules. Use --adapter.")
    model = words[0] if len(words) == 2 else DEFAULT_MODEL
    prompt = words[-1]
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed
    )
    media = {"image": image, "video": video, "audio": audio, "file": file}
    parts = [{"type": kind, kind: each} for kind, given in media.items() for each in given or ()]
    _check_files(parts)
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]

    from jaxmm.llm import LLM
    from jaxmm.memory.report import render

    with LLM(model, **_for_one_question(model, media, settings)) as llm:
        console.print(render(llm.plan), "")
        begun = False
        for piece in llm.stream(messages, params):
            console.print(piece.reasoning, end="", style="dim", soft_wrap=True)
            text = piece.text if begun else piece.text.lstrip()
            begun = begun or bool(text)
            print(text, end="", flush=True)
        print()


def _looks_like_a_model(word: str) -> bool:
    # Path.is_dir raises for a prompt that is too long to be a file name.
    is_checkpoint = os.path.isdir(word) and any(Path(word).glob("*config.json"))  # noqa: PTH112
    return is_checkpoint or bool(_HUB_NAME.fullmatch(word))


def _for_one_question(
    model: str, media: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """The settings, over defaults that leave out the programs that would only delay the answer."""
    from jaxmm.memory.target import attached_gpu
    from jaxmm.model_files.folder import ModelFolder
    from jaxmm.models.families import has_spans

    defaults: dict[str, Any] = {}
    if not settings.keys() & {"max_num_seqs", "max_num_batched_tokens"}:
        defaults["max_num_seqs"] = 1
        # Short steps would make a model with spans shrink its images.
        if not has_spans(ModelFolder.for_settings(model, Settings.parse(settings))):
            step_tokens = _GPU_STEP_TOKENS if attached_gpu() else _CPU_STEP_TOKENS
            defaults["max_num_batched_tokens"] = step_tokens
    if not media["video"]:  # whose sound may be wanted too
        unused = ["video"] if media["audio"] else ["video", "audio"]
        defaults["limit_mm_per_prompt"] = dict.fromkeys(unused, 0)
    return defaults | settings


def _check_files(parts: list[dict[str, str]]) -> None:
    """Reads their headers now, so that a wrong path does not cost a whole start-up."""
    from jaxmm.intake.opening import open_part
    from jaxmm.media.decoders import Decoders
    from jaxmm.media.fetch import is_url
    from jaxmm.media.kinds import KINDS

    with closing(Decoders()) as decoders:
        for given in parts:
            kind = given["type"]
            part = KINDS[kind].read(given, f"--{kind} {given[kind]:.200}")
            if not is_url(part.source):
                open_part(part, decoders)
