"""The prompts that let later ones go first: those that cannot meet the TTFT SLO, and those that are compacting."""

from kvrelay.engine.sequence import Precedence, Sequence, State
from kvrelay.routing.chunks import PATIENCE


class YieldingPrompts:
    """This part of the scheduler moves a sequence between yielding and normal precedence."""

    def __init__(self) -> None:
        self._patience: dict[Sequence, int] = {}
        """Each gets normal precedence once this many tokens of other prompts have gone before it."""

    def add(self, sequence: Sequence) -> None:
        if sequence.precedence is Precedence.NORMAL:
            sequence.precedence = Precedence.YIELDING
            self._patience[sequence] = PATIENCE * sequence.work_left

    def remove(self, sequence: Sequence) -> None:
        if self._patience.pop(sequence, None) is not None:
            sequence.precedence = Precedence.NORMAL

    def use_up_patience(self, passing_tokens: int) -> None:
        for sequence in list(self._patience):
            self._patience[sequence] -= passing_tokens
            if self._patience[sequence] <= 0 or sequence.state is State.DONE:
                self.remove(sequence)
