"""`jaxmm batch`: many requests from a file, a document or a folder, resumably."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxmm.cli.options import with_engine_flags
from jaxmm.common.progress import console, warn
from jaxmm.common.units import format_count
from jaxmm.errors import ModelError, SettingsError
from jaxmm.options.declaration import declared
from jaxmm.options.settings import DEFAULT_MODEL, Settings, flag

if TYPE_CHECKING:
    from jaxmm.batch.as_markdown import MarkdownFolder
    from jaxmm.batch.results import Results
    from jaxmm.batch.run import Outcome


@with_engine_flags
def batch(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] IN OUT",
            help="IN is OpenAI's batch JSON Lines, a document or a folder. OUT is JSON Lines.",
        ),
    ],
    prompt: Annotated[str | None, typer.Option(help="What to ask of each file or page.")] = None,
    system: Annotated[str | None, typer.Option(help="Where a request has none.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A JSON schema for the answers.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the results as a table.")] = None,
    xlsx: Annotated[Path | None, typer.Option(help="The same, for Excel or LibreOffice.")] = None,
    markdown: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Convert each document to a Markdown file in this folder."
        ),
    ] = None,
    pages: Annotated[str | None, typer.Option(help="Of each document, like 1-3,7,10-.")] = None,
    dpi: Annotated[
        int | None, typer.Option(min=10, max=1200, help="For PDFs. Default: the model's size.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Where a request sets none.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Where a request sets none.")] = None,
    extra_body: Annotated[
        str | None, typer.Option(metavar="JSON", help="Any other request options, as defaults.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try again what failed before.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if any failed.")] = False,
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
    from jaxmm.batch.as_csv import write_csv
    from jaxmm.batch.as_markdown import MarkdownFolder
    from jaxmm.batch.as_xlsx import write_xlsx
    from jaxmm.batch.defaults import embedding_defaults, for_markdown, read_schema, request_defaults
    from jaxmm.batch.files import Documents, ForMarkdown, PageRanges
    from jaxmm.batch.inputs import CHAT_ROUTE, EMBEDDING_ROUTE, BatchInput, Item
    from jaxmm.batch.lines import Lines
    from jaxmm.batch.loops import retries_for
    from jaxmm.batch.recipes import recipe_for
    from jaxmm.batch.results import Results
    from jaxmm.batch.run import answering_here, answering_on_ray, run
    from jaxmm.batch.table import Table

    if len(words) not in (2, 3):
        raise typer.BadParameter("give an optional MODEL, then IN and OUT.")
    model = words[0] if len(words) == 3 else DEFAULT_MODEL
    source, out = (Path(word).expanduser().resolve() for word in words[-2:])
    asked = {"--csv": csv, "--xlsx": xlsx}
    tables = {name: path.expanduser().resolve() for name, path in asked.items() if path}
    root = markdown.expanduser().resolve() if markdown else None
    _check_paths(source, out, tables, root)
    has_page_flags = pages is not None or dpi is not None or markdown is not None
    embeds = _embeds(model, settings)
    is_media = _is_media(source)
    if embeds and is_media:
        prompt = prompt or ""
    _check_kind(source, is_media, prompt is not None or markdown is not None, has_page_flags)
    fields = read_schema(schema) if schema else None
    if embeds:
        lengths = {"max_tokens": max_tokens, "temperature": temperature}
        defaults = embedding_defaults(
            extra_body, {**lengths, "schema": schema, "markdown": markdown}
        )
    else:
        defaults = request_defaults(max_tokens, temperature, fields, extra_body)
    conversion = None
    if root:
        conversion = ForMarkdown(root, retries_for(defaults, retry_failed))
        defaults = for_markdown(defaults)
        recipe = recipe_for(model, settings)
        prompt = recipe.prompt if prompt is None else prompt

    inputs: BatchInput
    if prompt is None:
        has_adapters = bool(settings.get("lora_modules") or settings.get("enable_lora"))
        inputs = Lines(source, defaults, system, has_adapters=has_adapters)
    elif "lora_modules" in settings:
        raise SettingsError(
            "Only a file of requests can choose among --lora-modules. Use --adapter."
        )
    else:
        selected = PageRanges() if pages is None else PageRanges.parse(pages)
        outputs = out, *tables.values()
        route = EMBEDDING_ROUTE if embeds else CHAT_ROUTE
        inputs = Documents(
            source, prompt, defaults, system, selected, dpi, outputs, not ray, conversion, route
        )
    listed = list(inputs.items())
    if not any(isinstance(each, Item) for each in listed):
        reasons = "".join(f" Skipped {each[0]!r}: {each[1]}." for each in listed[:3])
        what = "requests" if prompt is None else "images, pages or clips"
        raise SettingsError(f"{source} holds no {what}.{reasons}")
    if root:
        _make_folder(root)

    answering = (
        nullcontext(answering_on_ray(ray, ray_workers, model, settings, inputs))
        if ray
        else answering_here(model, settings, inputs)
    )
    with Results(out, _engine(model, settings)) as results, answering as start:
        _check_local_weights(results, model, settings)
        folder = MarkdownFolder(root, results, recipe.to_markdown) if root else None
        outcome = run(listed, inputs, results, start, retry_failed=retry_failed, markdown=folder)
        _summarise(out, results, outcome, folder)
        for name, path in tables.items():
            write = write_csv if name == "--csv" else write_xlsx
            write(Table(results, fields), path)
        counts = results.counts
    bad = folder.bad_pages.total() if folder else counts.failed
    if (
        not counts.answered
        or outcome.unsettled
        or (strict and bad)
        or (folder and folder.unwritten)
    ):
        raise typer.Exit(1)


def _check_paths(source: Path, out: Path, tables: dict[str, Path], markdown: Path | None) -> None:
    if not source.exists():
        raise SettingsError(
            f"IN, {source}, is neither a file nor a folder. The arguments are [MODEL] IN OUT, and "
            "OUT is needed with --markdown too."
        )
    if markdown in (out, *tables.values()):
        raise SettingsError("--markdown must name a folder, and neither OUT nor a table.")
    for name, table in tables.items():
        if [source, out, *tables.values()].count(table) > 1:
            raise SettingsError(f"{name} must name a file of its own, and neither IN nor OUT.")
        if table.is_dir() or not (table.parent.is_dir() or table.parent in (out.parent, markdown)):
            raise SettingsError(f"{name} {table} is not a file in a folder that exists.")
    if out.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        warn(f"{out.name} will hold JSON Lines. --xlsx or --csv FILE writes a table.")
    elif out.suffix.lower() == ".md":
        warn(f"{out.name} will hold JSON Lines. --markdown DIR writes Markdown files.")


def _make_folder(root: Path) -> None:
    """Makes the folder of --markdown, so that a wrong path is refused before the work."""
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(
            f"Cannot make the folder --markdown {root}: {error.strerror}."
        ) from None


def _check_local_weights(results: "Results", model: str, settings: dict[str, Any]) -> None:
    """This spares the wait for an engine. The hub's weights are checked at their first answer."""
    from jaxmm.batch.weights import weights_of

    if results.weights and Path(model).expanduser().is_dir():
        results.check_weights(weights_of(model, settings))


def _embeds(model: str, settings: dict[str, Any]) -> bool:
    from jaxmm.model_files.folder import ModelFolder
    from jaxmm.model_files.pooling import read_pooling

    parsed = Settings(**settings)
    try:
        folder = ModelFolder.for_settings(model, parsed)
    except ModelError:  # a finished batch needs no model, and any other will name the fault
        return False
    pooling = read_pooling(folder, parsed)
    if pooling and pooling.task == "score":
        raise SettingsError("MODEL is a reranker, which a batch does not run. Use llm.score.")
    return pooling is not None


def _is_media(source: Path) -> bool:
    from jaxmm.batch.listing import kind_of

    return source.is_dir() or (source.is_file() and kind_of(source) is not None)


def _check_kind(source: Path, is_media: bool, has_task: bool, has_page_flags: bool) -> None:
    if has_page_flags and not is_media:
        raise SettingsError(
            f"--markdown, --pages and --dpi need a PDF, an image or a folder, and {source.name} is "
            "none of those. If it is another kind of document, save it as a PDF first."
        )
    if is_media != has_task:
        raise SettingsError(
            "A folder or a document needs --prompt or --markdown, and a file of requests takes "
            "neither."
        )


def _engine(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What each result says of its engine. Stored results resume only while this stays the same."""
    from jaxmm.batch.run import located

    parsed = Settings(**settings)
    record = {"MODEL": located(model)}
    for name, setting in declared(Settings).items():
        value = getattr(parsed, name)
        if setting.shapes_answers and value != setting.default:
            # A word stays as it was written, even if it is an alias such as `half`.
            record[flag(name)] = settings[name] if isinstance(value, str) else value
    if "adapter" in settings:
        record["--adapter"] = located(settings["adapter"])
    return record


def _summarise(
    out: Path, results: "Results", outcome: "Outcome", markdown: "MarkdownFolder | None"
) -> None:
    from jaxmm.batch.as_markdown import BLANK_MARK

    answered, failed, cut_off, looped = results.counts
    if markdown:
        answered -= cut_off + looped
    loops = f"{looped:,} looped, " if markdown or looped else ""
    lines = [
        f"{out} holds {format_count(len(results), 'result')}, {outcome.from_before:,} from before: "
        f"{answered:,} answered, {failed:,} failed, {cut_off:,} cut off, {loops}"
        f"{outcome.skipped:,} skipped."
    ]
    if markdown:
        left = f" {len(markdown.unwritten):,} could not be written." if markdown.unwritten else ""
        files = format_count(markdown.written, "Markdown file")
        lines.append(f"{markdown.root} holds {files}.{left}")
        if blank := markdown.blank_pages.total():
            lines.append(f"Pages that looked blank: {blank:,}. Each is marked {BLANK_MARK}.")
    if cut_off:
        lines.append("Answers that were cut off reached --max-tokens or the end of the context.")
    if markdown and markdown.bad_pages.total():
        more = " Give it a larger --max-tokens for those that were cut off." if cut_off else ""
        lines.append(f"Bad pages are marked in their files. --retry-failed tries them again.{more}")
    elif failed and not markdown:
        lines.append("--retry-failed tries the failures again.")
    if outcome.unsettled:
        lines.append(f"{outcome.unsettled:,} kept changing, and have no result. Run it again.")
    console.print("\n".join(lines), soft_wrap=True)
