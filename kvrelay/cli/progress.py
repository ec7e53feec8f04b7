"""Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from kvrelay import terminal

LINE_EVERY_S = 2.0


def say(news: str) -> None:
    terminal.show(news, err=True)


@contextmanager
def showing_progress(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to be told how many are done, and of how many."""
    console, due_at = Console(stderr=True), 0.0
    columns = (BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            nonlocal due_at
            if bar.tasks[0].finished and done == total:
                return
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and (done == total or time.monotonic() >= due_at):
                due_at = time.monotonic() + LINE_EVERY_S
                say(f"{done:,} of {total:,} {unit}")

        yield show
