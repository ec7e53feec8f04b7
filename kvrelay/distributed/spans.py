"""The spans of a forward pass, as the leader sends them. A block table is sent only when it has changed."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

from kvrelay.kernels.batch import Span


class SentSpan(Struct, frozen=True, array_like=True, gc=False):
    """A Span whose block tables are indices of `SentSpans.tables`. Ranks never attend to a compacted prefix."""

    blocks: int
    start: int
    end: int
    slot: int
    window_blocks: int | None
    adapter: str
    is_draft: bool


class SentSpans(Struct, frozen=True, array_like=True):
    tables: list[int | list[int]]
    """A table that the previous forward pass had too is named by its index there."""
    spans: list[SentSpan]


class SpanEncoder:
    def __init__(self) -> None:
        self._tables: list[Sequence[int]] = []
        """The tables that were sent last. They are kept alive, so that no other table can get one of their ids."""

    def encode(self, spans: Sequence[Span]) -> SentSpans:
        previous = {id(table): index for index, table in enumerate(self._tables)}
        tables = {
            id(table): table for span in spans for table in (span.blocks, span.window_blocks) if table is not None
        }
        index_of = {key: index for index, key in enumerate(tables)}
        self._tables = list(tables.values())
        sent = [
            SentSpan(
                index_of[id(span.blocks)],
                span.start,
                span.end,
                span.slot,
                None if span.window_blocks is None else index_of[id(span.window_blocks)],
                span.adapter,
                span.is_draft,
            )
            for span in spans
        ]
        return SentSpans([previous[key] if key in previous else list(table) for key, table in tables.items()], sent)


class SpanDecoder:
    """It must be given everything that its SpanEncoder returns, in order."""

    def __init__(self) -> None:
        self._tables: list[Sequence[int]] = []

    def decode(self, sent: SentSpans) -> list[Span]:
        tables = [self._tables[table] if isinstance(table, int) else array("i", table) for table in sent.tables]
        self._tables = tables
        return [
            Span(
                tables[span.blocks],
                span.start,
                span.end,
                span.slot,
                window_blocks=None if span.window_blocks is None else tables[span.window_blocks],
                adapter=span.adapter,
                is_draft=span.is_draft,
            )
            for span in sent.spans
        ]
