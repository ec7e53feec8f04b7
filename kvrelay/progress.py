"""Reports progress on standard error: as a bar on a terminal or in a notebook, and otherwise as occasional lines."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kvrelay import terminal

if TYPE_CHECKING:
    from rich.progress import Progress

LINE_EVERY_S = 2.0
NOTEBOOK_REDRAW_S = 0.2
NOTEBOOK_COLUMNS = 80


def say(message: str) -> None:
    terminal.show(message, err=True)


def can_draw_bars() -> bool:
    """Return whether standard error is a terminal or a notebook's cell."""
    from rich.console import Console

    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter


@contextmanager
def showing_progress(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the number done and the total."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    is_live = console.is_terminal and not console.is_jupyter
    due_at = 0.0
    columns = (BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not is_live, redirect_stdout=False)
    task = bar.add_task("", total=None)

    def show(done: int, total: int) -> None:
        nonlocal due_at
        if bar.tasks[0].finished and done == total:
            return
        bar.update(task, completed=done, total=total)
        if is_live or (done != total and time.monotonic() < due_at):
            return
        if console.is_jupyter:
            due_at = time.monotonic() + NOTEBOOK_REDRAW_S
            _draw_in_notebook(bar)
        else:
            due_at = time.monotonic() + LINE_EVERY_S
            say(f"{done:,} of {total:,} {unit}")

    try:
        with bar:
            yield show
    finally:
        if console.is_jupyter:
            say("")


def _draw_in_notebook(bar: "Progress") -> None:
    """Overwrite the cell's last line. rich's own live display needs ipywidgets, which many notebooks lack."""
    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False, color_system="standard", width=NOTEBOOK_COLUMNS)
    with console.capture() as drawn:
        console.print(bar)
    console.file.write("\r" + drawn.get().rstrip("\n"))
    console.file.flush()
