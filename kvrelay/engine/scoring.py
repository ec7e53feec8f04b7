"""Prompt logprobs. The model hands over a few rows of logits at a time, and only their logprobs are kept."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.engine.persistent_batch import PersistentBatch
from kvrelay.engine.step import ScheduledSequence
from kvrelay.kernels.batch import upload
from kvrelay.kernels.interface import Kernels
from kvrelay.models.model import ScoredRows


class Scores(NamedTuple):
    """The logprobs of some consecutive prompt tokens, on the host."""

    targets: tuple[int, ...]
    top_logprobs: int
    likeliest: Tensor
    """These are the results of greedy sampling, which hold the top logprobs."""
    shortfalls: Tensor
    """Each target's logit is this far below the highest one."""


class PromptScorer:
    """Scores one step's sequences with the sampler's kernel, so that ties and rounding are as in an answer."""

    def __init__(self, kernels: Kernels, batch: PersistentBatch, sequences: Sequence[ScheduledSequence]) -> None:
        self.scores: defaultdict[str, list[Scores]] = defaultdict(list)
        """Each job's scores, in the order of its tokens."""
        self._kernels = kernels
        self._batch = batch
        self._sequences = sequences

    @property
    def rows(self) -> ScoredRows:
        return ScoredRows([len(s.scoring.targets) if s.scoring else 0 for s in self._sequences], self._score)

    def _score(self, span: int, first_row: int, logits: Tensor) -> None:
        sequence, batch = self._sequences[span], self._batch
        assert sequence.scoring
        targets = sequence.scoring.targets[first_row : first_row + len(logits)]
        top_logprobs = batch.set_up_scoring(sequence.scoring.top_logprobs)
        slots = upload(np.full(len(targets), batch.scratch.slot, np.int32), logits.device)
        likeliest = self._kernels.sample(logits.contiguous(), slots, slots, batch.sampling)
        shortfalls = logits.amax(1) - logits.gather(1, upload(np.array(targets)[:, None], logits.device))[:, 0]
        on_host = likeliest.to("cpu", non_blocking=True), shortfalls.to("cpu", non_blocking=True)
        self.scores[sequence.job].append(Scores(targets, top_logprobs, *on_host))
