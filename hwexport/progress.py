"""Progress on stderr. Bars show on a terminal only, and leave nothing behind."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def working(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar while the block runs. Yields a function that advances it."""
    if not sys.stderr.isatty():
        yield lambda steps: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda steps: bar.advance(task, steps)


@contextmanager
def phases(tool: str) -> Iterator[Callable[[str], None]]:
    """For work that takes minutes. Each phase gets a line, in a log as on a terminal."""
    start = time.monotonic()

    def say(phase: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {tool}: {phase}", file=sys.stderr, flush=True)

    with working(tool):
        yield say
