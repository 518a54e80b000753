"""Progress of long tasks, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

console = Console(stderr=True, highlight=False, markup=False)
_LOG_EVERY_SECONDS = 10


def warn(text: str) -> None:
    """File names and errors may hold control characters, which a terminal would obey."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    console.print(shown, style="yellow", soft_wrap=True)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar on a terminal, and a line now and then in a log."""
    started = time.monotonic()
    logged = started
    columns = title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(title, total=total)

    def advance(amount: int) -> None:
        nonlocal logged
        bar.advance(task, amount)
        if bar.disable and time.monotonic() - logged > _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            console.print(f"{title}: {bar.tasks[0].percentage:.0f}%")

    if bar.disable:
        console.print(f"{title}...")
        yield advance
    else:
        with bar:
            yield advance
    console.print(f"{title}: done in {time.monotonic() - started:.1f} s", style="dim")
