import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from kvrelay.terminal import escape_controls, show


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns. A cell is plain text: it is never read as markup, wrapped or cut short."""
    lines = [[escape_controls(cell, sys.stdout, one_line=True) for cell in row] for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        show(f" {'  '.join(cells)}".rstrip(" "), bold=number == 0)
