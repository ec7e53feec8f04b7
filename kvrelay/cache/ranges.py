"""Sets of a sequence's block indexes, kept as ranges so that their cost does not grow with the prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise, starmap
from operator import attrgetter


class BlockRanges:
    def __init__(self, blocks: range = range(0)) -> None:
        self.runs = [blocks] if blocks else []
        """The runs are in ascending order, and no two of them touch."""

    @property
    def edges(self) -> list[int]:
        return [edge for run in self.runs for edge in (run.start, run.stop)]

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __bool__(self) -> bool:
        return bool(self.runs)

    def __contains__(self, block: int) -> bool:
        index = bisect_right(self.runs, block, key=attrgetter("start"))
        return index > 0 and block in self.runs[index - 1]

    def add(self, blocks: range) -> None:
        if not blocks:
            return
        self.remove(blocks)
        joined: list[range] = []
        for run in sorted([*self.runs, blocks], key=attrgetter("start")):
            if joined and joined[-1].stop == run.start:
                joined[-1] = range(joined[-1].start, run.stop)
            else:
                joined.append(run)
        self.runs = joined

    def remove(self, blocks: range) -> None:
        if not blocks:
            return
        self.runs = [
            part
            for run in self.runs
            for part in (range(run.start, min(run.stop, blocks.start)), range(max(run.start, blocks.stop), run.stop))
            if part
        ]

    def within(self, blocks: range) -> list[range]:
        """Return the parts of the runs that lie among these blocks."""
        parts = (range(max(run.start, blocks.start), min(run.stop, blocks.stop)) for run in self.runs)
        return [part for part in parts if part]

    def missing_from(self, blocks: range) -> list[int]:
        """Return those of these blocks that are not in the set."""
        missing = BlockRanges(blocks)
        for run in self.runs:
            missing.remove(run)
        return [block for run in missing.runs for block in run]

    def overlap(self, other: "BlockRanges") -> int:
        """Return how many blocks are in both sets."""
        return sum(len(run) for run in split(self.runs, other.edges) if run.start in other)

    def after_first(self, count: int) -> Iterator[range]:
        """Yield the runs that remain without the first `count` blocks."""
        for run in self.runs:
            if count < len(run):
                yield run[count:]
            count = max(0, count - len(run))


def split(runs: Iterable[range], edges: Iterable[int]) -> list[range]:
    """Cut ascending runs before each of these blocks."""
    cuts = sorted(set(edges))
    parts: list[range] = []
    for run in runs:
        inside = cuts[bisect_right(cuts, run.start) : bisect_left(cuts, run.stop)]
        parts += starmap(range, pairwise([run.start, *inside, run.stop]))
    return parts
