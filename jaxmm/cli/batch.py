"""`jaxmm batch`: many requests from a file or a folder, resumably."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmm.cli.options import with_engine_flags
from jaxmm.config import DEFAULT_MODEL, Settings
from jaxmm.errors import SettingsError
from jaxmm.params import SamplingParams


@with_engine_flags
def batch(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] IN OUT",
            help="IN is OpenAI's batch JSON Lines, or a folder of images. OUT is JSON Lines.",
        ),
    ],
    prompt: Annotated[
        str | None, typer.Option(help="What to ask of each image in a folder.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Where a request sets none.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Where a request sets none.")] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or on a `local` one."),
    ] = None,
    ray_workers: Annotated[
        int | None,
        typer.Option(min=1, help="Default: as many as the GPUs allow, or one a machine."),
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Answer a batch. Run the same command again to carry on after a stop."""
    from jaxmm.batch.inputs import Folder, Inputs, Lines
    from jaxmm.batch.results import Results
    from jaxmm.progress import console, progress

    if len(words) not in (2, 3):
        raise typer.BadParameter("give an optional MODEL, then IN and OUT.")
    model, *paths = [DEFAULT_MODEL, *words][-3:]
    source, out = (Path(path).expanduser().resolve() for path in paths)
    if source.is_dir() != (prompt is not None):
        raise SettingsError("A folder of images needs --prompt, and a file of requests takes none.")
    Settings.parse(settings)
    given: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    SamplingParams(**given)
    defaults = {name: value for name, value in given.items() if value is not None}
    inputs: Inputs = Lines(source, defaults) if prompt is None else Folder(source, prompt, defaults)
    if not any(inputs.items()):
        raise SettingsError(f"{source} holds no {'requests' if prompt is None else 'images'}.")

    with Results(out) as results:
        total, before = sum(1 for _ in results.pending(inputs.items())), len(results)
        if total and not ray:
            from jaxmm.batch.worker import Worker

            worker = Worker(model, model, settings)
        with progress(f"Answering {total:,} requests", total) as advance:

            def done(record: dict[str, Any]) -> None:
                if results.add(record):
                    advance(1)
                    if record["error"]:
                        console.print(record["error"]["message"], style="yellow", soft_wrap=True)

            items = results.pending(inputs.items())
            if total and ray:
                from jaxmm.batch.cluster import run_on_ray

                place = str(Path(model).resolve()) if Path(model).is_dir() else model
                run_on_ray(ray, ray_workers, (place, model, settings), inputs, items, done)
            elif total:
                with worker.llm:
                    worker.run(((item, inputs.call(item)) for item in items), done)
        counts = f"{len(results):,} results, {before:,} from before and {results.failed:,} failed"
        console.print(f"{out} holds {counts}.", soft_wrap=True)
