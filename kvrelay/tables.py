"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*heading, box=None)
    for row in rows:
        table.add_row(*row)
    # Wide enough that no cell is cut short; a narrow terminal wraps the lines instead.
    Console(markup=False, highlight=False, width=200).print(table)
