"""Progress on stderr: bars that leave nothing behind on a terminal, and plain lines elsewhere."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_FIRST_LINE = 1.5
_NEXT_LINE = 20.0
"""In seconds. Quick work stays silent."""

IS_HIDDEN = ContextVar("IS_HIDDEN", default=False)
"""While it is set, this thread's work shows no progress."""


@dataclass(eq=False)
class _Activity:
    label: str
    total: int | None
    done: int = 0
    due: float = field(default_factory=lambda: time.monotonic() + _FIRST_LINE)
    started: float = field(default_factory=time.monotonic)
    advanced: float = 0
    """When `done` last grew."""

    def status(self, now: float) -> str:
        """The time left assumes that the rest goes at the pace so far."""
        if not self.total:
            return self.label
        text = f"{self.label}, {self.done / self.total:.0%}"
        if not self.done:
            return text
        left = self.started + (self.advanced - self.started) * self.total / self.done - now
        if left < 1:
            return text
        return text + (f", {left:.0f} s left" if left < 100 else f", {left / 60:.0f} min left")


_tasks: list[_Activity] = []
_START = time.monotonic()


def _say(text: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def _has_bars() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"


def log_slow_work() -> None:
    """Where there are no bars, print a line now and then. A library call prints none."""

    def watch() -> None:
        while True:
            time.sleep(0.25)
            tasks = list(_tasks)
            now = time.monotonic()
            if due := [task for task in tasks if task.due <= now]:
                task = due[-1]
                _say(task.status(now))
                for outer in tasks[: tasks.index(task) + 1]:
                    outer.due = now + _NEXT_LINE

    if not _has_bars():
        threading.Thread(target=watch, daemon=True).start()


@cache
def _bars() -> "Progress":
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    return progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)


@contextmanager
def working(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show progress while the block runs. Yields a function that advances it."""
    if IS_HIDDEN.get():
        yield lambda steps: None
        return
    task = _Activity(label, total)
    bars = _bars() if _has_bars() else None
    with ExitStack() as stack:
        if bars:
            if not _tasks:
                stack.enter_context(bars)
            stack.callback(bars.remove_task, bar := bars.add_task(label, total=total))
        _tasks.append(task)
        stack.callback(_tasks.remove, task)

        def advance(steps: int) -> None:
            task.advanced = time.monotonic()
            task.done += steps
            if bars:
                bars.advance(bar, steps)

        yield advance


@contextmanager
def hidden() -> Iterator[None]:
    token = IS_HIDDEN.set(True)
    try:
        yield
    finally:
        IS_HIDDEN.reset(token)


@contextmanager
def phases(tool: str) -> Iterator[Callable[[str], None]]:
    """For a tool that runs for minutes. Yields a function that prints a line for a phase."""
    with working(tool):
        yield lambda phase: _say(f"{tool}: {phase}")
