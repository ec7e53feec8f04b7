"""Keeps a step's draft tokens until it is known how many of them recurrent state must take in."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from kvrelay.kernels.batch import Span, upload


class DraftRows:
    """Holds each recurrent layer's projections of the drafts, so that accepting them repeats no matrix product."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._device = device
        self._sequences: list[tuple[Span, list[Span]]] = []
        rows, first_row = [], 0
        for span in spans:
            if span.is_draft:
                self._sequences[-1][1].append(span)
                rows.append(first_row)
            else:
                self._sequences.append((span, []))
            first_row += span.end - span.start
        self._rows = upload(np.array(rows, np.int32), device)
        self._projected: dict[int, Tensor] = {}

    def keep(self, layer: int, projected: Tensor) -> None:
        self._projected[layer] = projected[self._rows]

    def accepted_spans(self, accepted: Sequence[int]) -> list[Span]:
        """Return one span for the accepted drafts of each sequence that has any."""
        return [
            structs.replace(drafts[count - 1], start=span.end, slot=span.slot, is_draft=False)
            for (span, drafts), count in zip(self._sequences, accepted, strict=True)
            if count
        ]

    def accepted_rows(self, accepted: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each recurrent layer's index, with its projected rows for `accepted_spans`."""
        rows: list[int] = []
        first_row = 0
        for (_, drafts), count in zip(self._sequences, accepted, strict=True):
            rows += range(first_row, first_row + count)
            first_row += len(drafts)
        chosen = upload(np.array(rows, np.int32), self._device)
        for layer, projected in self._projected.items():
            yield layer, projected[chosen]
