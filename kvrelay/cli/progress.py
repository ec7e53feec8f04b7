"""Reports progress on standard error: as a bar on a terminal, and otherwise as a line every few seconds."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvrelay import terminal

LINE_EVERY_S = 2.0


def say(message: str) -> None:
    terminal.show(message, err=True)


@contextmanager
def showing_progress(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the number done and the total."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    due_at = 0.0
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
