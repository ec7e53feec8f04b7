"""Token masks: the tokens that each answer's grammar allows next. They are computed while the forward pass runs.

A mask depends only on the grammar, the sampling options and the answer's tokens, so any worker can take an answer over.
The tokens that can end an answer are its stop tokens and the model's end tokens. They follow these rules:

1. Stop tokens are allowed, and end the answer, wherever it matches the grammar and has `min_tokens`.
2. Anywhere else they are masked, and so are end tokens that are not stop tokens (`ignore_eos`).
3. If that leaves nothing, those that the grammar needs as text are allowed, and do not end the answer.
4. If the grammar can go no further, all are allowed and end the answer, whatever `min_tokens` and `ignore_eos` say.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.grammars import CompiledGrammar, JobGrammars
from kvrelay.engine.step import SamplerSetup
from kvrelay.kernels.sampling import RESULT

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

REPLAYED_AT_ONCE = 256
"""llguidance holds the GIL while it consumes tokens, so a long answer is replayed in parts."""
SPECIAL_TOKEN_MARK = b"\xff"
"""llguidance puts this byte, which no UTF-8 text has, before a special token."""
MAX_ERROR_CHARACTERS = 300
SLOW_STEP_S = 0.1
TIMED_STEPS = 16
"""If a step's masks take longer than SLOW_STEP_S together, those of this many later steps are timed one by one."""
SLOW_MASK_S = 0.005
MAX_EXCESS_S = 0.25
"""A request fails once its timed masks have taken this much processor time beyond SLOW_MASK_S each.

Within llguidance's own limits, one mask of an ambiguous grammar can take that long, and the whole step waits for it.
"""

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
    """One answer's place in its grammar. Only `MaskThread` uses its matcher."""

    compiled: CompiledGrammar
    matcher: "LLMatcher"

    def __init__(self, job: str, grammar: str, setup: SamplerSetup, vocab_size: int) -> None:
        self.pending: PendingToken | None = None
        """The token that was sampled under the last mask. It is None before the first mask."""
        self._excess_s = 0.0
        self._is_stuck = False
        self._job = job
        self._grammar = grammar
        self._answer = setup.history[setup.answer_start :]
        self._vocab_size = vocab_size
        self._stop_tokens = frozenset(token for token in setup.sampling.stop_tokens if token < vocab_size)
        self._first_stop_position = setup.answer_start + setup.sampling.min_tokens

    @property
    def error(self) -> str | None:
        if self.matcher.is_error():
            problem = self.matcher.get_error().partition("\n")[0][:MAX_ERROR_CHARACTERS]
        elif self._excess_s > MAX_EXCESS_S:
            problem = f"each token's mask takes over {1000 * SLOW_MASK_S:g} ms"
        elif self._is_stuck:
            problem = "the vocabulary has no token for the text that must follow"
        else:
            return None
        return f"the grammar cannot be followed any further ({problem}); simplify the schema or the grammar"

    def start(self, grammars: JobGrammars) -> None:
        """Make a matcher, and bring it to the end of the answer so far."""
        self.compiled = grammars.compile(self._job, self._grammar)
        self.matcher = self.compiled.matcher.deep_copy()
        self._end_tokens = frozenset(self.compiled.tokenizer.eos_tokens)
        self._closing_tokens = self._stop_tokens | self._end_tokens
        self._closing_bytes, self._closing_bits = _bits_of(self._closing_tokens)
        self._stop_bytes, self._stop_bits = _bits_of(self._stop_tokens)
        for first in range(0, len(self._answer), REPLAYED_AT_ONCE):
            self.matcher.consume_tokens(list(self._answer[first : first + REPLAYED_AT_ONCE]))

    def fill_timed(self, words: NDArray[np.int32]) -> None:
        """Write the matcher's mask to `words`, and note whether that was slow."""
        began_s = time.thread_time()
        self.matcher.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)
        self._excess_s = max(0.0, self._excess_s + time.thread_time() - began_s - SLOW_MASK_S)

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
        self._is_stuck = not np.count_nonzero(allowed)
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
    def __init__(self, grammars: JobGrammars) -> None:
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, "masks")
        self._timing_threads = ThreadPoolExecutor(thread_name_prefix="timed masks")
        self._steps_to_time = 0

    def submit(self, wanted: Sequence[tuple[Constraint, int]]) -> Future[Masks]:
        """Start to compute each constraint's mask for the token at its position."""
        return self._thread.submit(self._compute, wanted)

    @cached_property
    def _pool(self) -> "LLExecutor":
        """A call to the pool covers a whole batch, so it waits for the GIL once and not for each row."""
        from llguidance import LLExecutor

        return LLExecutor()

    def _compute(self, wanted: Sequence[tuple[Constraint, int]]) -> Masks:
        constraints = [constraint for constraint, _ in wanted]
        for constraint in constraints:
            if constraint.pending is None:
                constraint.start(self._grammars)
        if sampled := [(each.matcher, each.pending.wait()) for each in constraints if each.pending]:
            self._pool.consume_token_par(sampled)
        masks = Masks(self._matchers_masks(constraints), [], [])
        for (constraint, position), allowed in zip(wanted, masks.allowed, strict=True):
            masks.ending_tokens.append(frozenset() if constraint.error else constraint.complete(allowed, position))
            masks.errors.append(constraint.error)
        return masks

    def _matchers_masks(self, constraints: Sequence[Constraint]) -> Bits:
        from llguidance.numpy import fill_next_token_bitmask_par

        words = np.zeros((len(constraints), -(-constraints[0].compiled.tokenizer.vocab_size // 32)), np.int32)
        began_at = time.monotonic()
        if self._steps_to_time:
            list(self._timing_threads.map(Constraint.fill_timed, constraints, words))
        else:
            matchers = [(constraint.matcher, row) for row, constraint in enumerate(constraints)]
            fill_next_token_bitmask_par(self._pool, matchers, words)
        was_slow = time.monotonic() - began_at > SLOW_STEP_S
        self._steps_to_time = TIMED_STEPS if was_slow else max(0, self._steps_to_time - 1)
        return words.view(np.uint8)


def _bits_of(tokens: frozenset[int]) -> tuple[NDArray[np.intp], Bits]:
    """Return the indices of the mask's bytes that hold these tokens, and the tokens' bits in each of them."""
    bits: dict[int, int] = {}
    for token in tokens:
        bits[token // 8] = bits.get(token // 8, 0) | 1 << token % 8
    return np.fromiter(bits, np.intp), np.fromiter(bits.values(), np.uint8)
