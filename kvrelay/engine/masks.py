"""Token masks: the tokens that each answer's grammar allows next. They are computed while the forward pass runs.

A mask depends only on the grammar, the sampling options and the answer's tokens, so any worker can take an answer over.
The tokens that can end an answer are its stop tokens and the model's end tokens. They follow these rules:

1. Stop tokens are allowed, and end the answer, wherever it matches the grammar and has `min_tokens`.
2. Anywhere else they are masked, and so are end tokens that are not stop tokens (`ignore_eos`).
3. If that leaves nothing, those that the grammar needs as text are allowed, and do not end the answer.
4. If the grammar can go no further, all are allowed and end the answer, whatever `min_tokens` and `ignore_eos` say.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.grammars import CompiledGrammar, Grammars
from kvrelay.engine.step import SamplerSetup
from kvrelay.kernels.sampling import RESULT

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

REPLAYED_AT_ONCE = 256
"""llguidance holds the GIL while it consumes tokens, so a long answer is replayed in parts."""
SPECIAL_TOKEN_MARK = b"\xff"
"""llguidance puts this byte, which no UTF-8 text has, before a special token."""
MAX_ERROR_CHARACTERS = 300

Bits = NDArray[np.uint8]
"""Token `t` is allowed if bit `t % 8` of byte `t // 8` is set."""


class PendingToken(NamedTuple):
    """A token in the sampler's results. On a GPU, they are on the host only once `copied` has happened."""

    results: Tensor
    row: int
    copied: torch.cuda.Event | None

    def wait(self) -> int:
        if self.copied:
            self.copied.synchronize()
        return int(self.results.numpy().view(RESULT)["token"][self.row, 0])


class Masks(NamedTuple):
    """Each field has a row for each constraint."""

    allowed: Bits
    ending_tokens: list[frozenset[int]]
    """The answer ends if one of these is sampled."""
    errors: list[str | None]


class Constraint:
    """One answer's place in its grammar. Only the mask thread uses its matcher."""

    compiled: CompiledGrammar
    matcher: "LLMatcher"

    def __init__(self, grammar: str, setup: SamplerSetup, vocab_size: int) -> None:
        self.pending: PendingToken | None = None
        """The token that was sampled under the last mask. It is None before the first mask."""
        self._grammar = grammar
        self._answer = setup.history[setup.answer_start :]
        self._vocab_size = vocab_size
        self._stop_tokens = frozenset(token for token in setup.sampling.stop_tokens if token < vocab_size)
        self._first_stop_position = setup.answer_start + setup.sampling.min_tokens

    def start(self, grammars: Grammars) -> None:
        """Make a matcher, and bring it to the end of the answer so far."""
        self.compiled = grammars.compile(self._grammar)
        self.matcher = self.compiled.matcher.deep_copy()
        self._end_tokens = frozenset(self.compiled.tokenizer.eos_tokens)
        self._closing_tokens = self._stop_tokens | self._end_tokens
        self._closing_bytes, self._closing_bits = _bits_of(self._closing_tokens)
        self._stop_bytes, self._stop_bits = _bits_of(self._stop_tokens)
        for first in range(0, len(self._answer), REPLAYED_AT_ONCE):
            self.matcher.consume_tokens(list(self._answer[first : first + REPLAYED_AT_ONCE]))

    def complete(self, allowed: Bits, position: int) -> frozenset[int]:
        """Apply this module's rules to the matcher's mask. Return the tokens that end the answer at this position."""
        if np.count_nonzero(allowed) == 1:
            self._mend_forced_token(allowed)
        accepts = self.matcher.is_accepting()
        as_text = allowed[self._closing_bytes]
        allowed[self._closing_bytes] = as_text & ~self._closing_bits
        if accepts and self._stop_tokens and position >= self._first_stop_position:
            allowed[self._stop_bytes] |= self._stop_bits
            return self._stop_tokens
        if np.count_nonzero(allowed):
            return frozenset()
        allowed[self._closing_bytes] = as_text
        if accepts:  # The matcher has added the end tokens, which are no text here.
            end_bytes, end_bits = _bits_of(self._end_tokens)
            allowed[end_bytes] &= ~end_bits
            if not np.count_nonzero(allowed):
                allowed[self._closing_bytes] = self._closing_bits
                return self._closing_tokens
        return frozenset()

    def _mend_forced_token(self, allowed: Bits) -> None:
        """Allow the next byte's token in place of a forced token that the grammar would reject.

        Where only one text can follow, llguidance allows only the first token that the tokenizer makes of that text.
        That token is wrong if the text spells a special token, or if the tokenizer normalizes it.
        """
        index = int(allowed.argmax())
        token = 8 * index + int(allowed[index]).bit_length() - 1
        if token < self._vocab_size and self.matcher.validate_tokens([token]):
            return
        byte, tokenizer = self.matcher.compute_ff_bytes()[:1], self.compiled.tokenizer
        if byte and byte != SPECIAL_TOKEN_MARK:
            tokens = tokenizer.greedy_tokenize(byte.decode()) if byte.isascii() else tokenizer.tokenize_bytes(byte)
            token_bytes, token_bits = _bits_of(frozenset(tokens))
            allowed[index] = 0
            allowed[token_bytes] = token_bits


class MaskThread:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, "masks")

    def submit(self, wanted: Sequence[tuple[Constraint, int]]) -> Future[Masks]:
        """Start to compute each constraint's mask for the token at its position."""
        return self._thread.submit(self._compute, wanted)

    @cached_property
    def _pool(self) -> "LLExecutor":
        """A call to the pool covers a whole batch, so it waits for the GIL once and not for each row."""
        from llguidance import LLExecutor

        return LLExecutor()

    def _compute(self, wanted: Sequence[tuple[Constraint, int]]) -> Masks:
        from llguidance.numpy import fill_next_token_bitmask_par

        constraints = [constraint for constraint, _ in wanted]
        for constraint in constraints:
            if constraint.pending is None:
                constraint.start(self._grammars)
        if sampled := [(each.matcher, each.pending.wait()) for each in constraints if each.pending]:
            self._pool.consume_token_par(sampled)
        words = np.zeros((len(constraints), -(-constraints[0].compiled.tokenizer.vocab_size // 32)), np.int32)
        fill_next_token_bitmask_par(self._pool, [(each.matcher, row) for row, each in enumerate(constraints)], words)
        masks = Masks(words.view(np.uint8), [], [])
        for (constraint, position), allowed in zip(wanted, masks.allowed, strict=True):
            matcher = constraint.matcher
            masks.ending_tokens.append(frozenset() if matcher.is_error() else constraint.complete(allowed, position))
            masks.errors.append(_describe(matcher.get_error()) if matcher.is_error() else None)
        return masks


def _bits_of(tokens: frozenset[int]) -> tuple[NDArray[np.intp], Bits]:
    """Return the indices of the mask's bytes that hold these tokens, and the tokens' bits in each of them."""
    bits: dict[int, int] = {}
    for token in tokens:
        bits[token // 8] = bits.get(token // 8, 0) | 1 << token % 8
    return np.fromiter(bits, np.intp), np.fromiter(bits.values(), np.uint8)


def _describe(error: str) -> str:
    first_line = error.partition("\n")[0][:MAX_ERROR_CHARACTERS]
    return f"its grammar cannot be followed any further ({first_line}); simplify the schema or the grammar"
