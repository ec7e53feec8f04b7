"""Advances the gated delta rule's matrices: a token at a time for decode and drafts, and a chunk at a time for prefill.

For each token, S becomes a * S + k u', where u = beta * (v - a * S' k), and the output is S' q. Within a chunk, let g
be the running sum of log(a), and D[t, j] = exp(g[t] - g[j]). The chunk's corrections U then solve

    (I + beta * D * K K', below the diagonal) U = beta * (V - exp(g) * K S)

That matrix does not depend on S, so one kernel inverts it for all chunks at once. The scan over the chunks, which is
serial, is then only matrix products. This is the method of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024).

The kernels' `mixed` is the convolution's float32 result: each row has the queries, the keys and the values. `rates` is
float32 [rows, value heads, 2], with log(a) and beta. A head's columns of S are independent, and a program takes some.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvrelay.kernels.gpu.device import await_previous_kernel, only_if

CHUNK_LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << CHUNK_LEVELS.value)
"""This many tokens are a chunk. It divides a prefill tile."""
MOST_STEPPED_ROWS = tl.constexpr(8)
"""A sequence with more rows than this, apart from its drafts, is advanced in chunks."""


class DeltaShape(NamedTuple):
    """A layer's sizes, which the kernels take as one constant."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    padded_key_dim: int
    padded_value_dim: int
    channels: int
    projected_width: int
    head_stride: int
    """The floats from one key head's state to the next, in a slot."""


@triton.jit
def read_recurrence(entry: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the fields of an entry of `Batch.recurrences`, with whether its slot has a state in place of `start`."""
    first_row, slot = tl.load(entry).to(tl.int64), tl.load(entry + 3).to(tl.int64)
    return first_row, tl.load(entry + 1), tl.load(entry + 2), slot, tl.load(entry + 4) > 0


@triton.jit
def _matrix(
    slots: tl.tensor, slot: tl.tensor, head: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to some columns of a value head's matrix, and their mask."""
    GROUP: tl.constexpr = S.value_heads // S.key_heads
    key = tl.arange(0, S.padded_key_dim)[:, None]
    state = slots + (slot * S.key_heads + head // GROUP) * S.head_stride
    pointers = state + (head % GROUP * S.key_dim + key) * S.value_dim + column[None, :]
    return pointers, (key < S.key_dim) & (column < S.value_dim)[None, :]


@triton.jit
def _queries_and_keys(
    mixed: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    key = tl.arange(0, S.padded_key_dim)[None, :]
    queries = mixed + row[:, None] * S.channels + head // (S.value_heads // S.key_heads) * S.key_dim + key
    inside = live[:, None] & (key < S.key_dim)
    return tl.load(queries, inside, 0.0), tl.load(queries + S.key_heads * S.key_dim, inside, 0.0)


@triton.jit
def solve_chunks(
    tiles: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    solved: tl.tensor,
    S: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one chunk of a prefill tile, and one value head.

    `solved` is float32 [rows, value heads, 2, CHUNK]. It gets each token's row of the inverse, times beta, and of the
    causal scores D * Q K'.
    """
    await_previous_kernel(USE_PDL)
    head, first, tile = tl.program_id(0), tl.program_id(1) * CHUNK, tiles + 4 * tl.program_id(2)
    tokens = tl.load(tile + 2) - tl.load(tile + 1) - first
    if tokens <= 0:
        return
    token = tl.arange(0, CHUNK)
    row, live = tl.load(tile).to(tl.int64) + first + token, token < tokens
    own = row * S.value_heads + head
    log_decay, beta = tl.cumsum(tl.load(rates + 2 * own, live, 0.0), 0), tl.load(rates + 2 * own + 1, live, 0.0)
    later, earlier = token[:, None], token[None, :]
    decay = tl.exp(tl.where(later >= earlier, log_decay[:, None] - log_decay[None, :], -float("inf")))
    queries, keys = _queries_and_keys(mixed, row, live, head, S)
    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * decay
    system = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * decay * beta[:, None]

    # This is forward substitution by blocks. Each level joins the inverses of two diagonal blocks into one.
    inverse = (later == earlier).to(tl.float32) - tl.where((later ^ earlier) == 1, system, 0.0)
    for level in tl.static_range(1, CHUNK_LEVELS):
        between = tl.where((later ^ earlier) >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision=PRECISION), inverse, input_precision=PRECISION)
    written = solved + own[:, None] * 2 * CHUNK + earlier
    tl.store(written, inverse * beta[None, :], live[:, None])
    tl.store(written + CHUNK, scores, live[:, None])


@triton.jit
def scan_chunks(
    recurrences: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    solved: tl.tensor,
    slots: tl.tensor,
    outputs: tl.tensor,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Advance each long sequence over its rows but drafts.

    Every product is transposed, so that the state is a left operand, which Hopper's tensor cores take from registers.
    """
    await_previous_kernel(USE_PDL)
    first_row, _, stored, slot, has_state = read_recurrence(recurrences + 5 * tl.program_id(2))
    if stored <= MOST_STEPPED_ROWS:
        return
    column, head = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    matrix, in_matrix = _matrix(slots, slot, head, column, S)
    state, token = tl.trans(tl.load(matrix, only_if(has_state, in_matrix), 0.0)), tl.arange(0, CHUNK)
    values = mixed + 2 * S.key_heads * S.key_dim + head * S.value_dim + column[:, None]
    for first in range(0, stored, CHUNK):
        row, live = first_row + first + token, first + token < stored
        own, inside = row * S.value_heads + head, live[None, :] & (column < S.value_dim)[:, None]
        token_decay = tl.load(rates + 2 * own, live, 0.0)
        log_decay, whole_decay = tl.cumsum(token_decay, 0)[None, :], tl.sum(token_decay)
        queries, keys = _queries_and_keys(mixed, row, live, head, S)
        inverse = tl.load(solved + own[:, None] * 2 * CHUNK + token[None, :], live[:, None], 0.0)
        scores = tl.load(solved + (own[:, None] * 2 + 1) * CHUNK + token[None, :], live[:, None], 0.0)
        errors = tl.load(values + row[None, :] * S.channels, inside, 0.0)
        errors -= tl.exp(log_decay) * tl.dot(state, tl.trans(keys), input_precision=PRECISION)
        result = tl.exp(log_decay) * tl.dot(state, tl.trans(queries), input_precision=PRECISION)
        corrections = tl.dot(errors, tl.trans(inverse), input_precision=PRECISION)
        result = tl.dot(corrections, tl.trans(scores), result, input_precision=PRECISION)
        tl.store(outputs + own[None, :] * S.value_dim + column[:, None], result, inside)
        corrections *= tl.exp(whole_decay - log_decay)
        state = tl.dot(corrections, keys, state * tl.exp(whole_decay), input_precision=PRECISION)
    tl.store(matrix, tl.trans(state), in_matrix)


@triton.jit
def step_tokens(
    recurrences: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    slots: tl.tensor,
    outputs: tl.tensor,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Advance each sequence over the rows that `scan_chunks` has left. The slot gets the state before the drafts."""
    await_previous_kernel(USE_PDL)
    first_row, count, stored, slot, has_state = read_recurrence(recurrences + 5 * tl.program_id(2))
    scanned = tl.where(stored > MOST_STEPPED_ROWS, stored, 0)
    if scanned == count:
        return
    column, head = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    matrix, in_matrix = _matrix(slots, slot, head, column, S)
    state, key = tl.load(matrix, only_if(has_state | (scanned > 0), in_matrix), 0.0), tl.arange(0, S.padded_key_dim)
    queries = mixed + head // (S.value_heads // S.key_heads) * S.key_dim + key
    values = mixed + 2 * S.key_heads * S.key_dim + head * S.value_dim + column
    for index in range(scanned, count):
        row = first_row + index
        own = row * S.value_heads + head
        query = tl.load(queries + row * S.channels, key < S.key_dim, 0.0)[:, None]
        own_key = tl.load(queries + row * S.channels + S.key_heads * S.key_dim, key < S.key_dim, 0.0)[:, None]
        value = tl.load(values + row * S.channels, column < S.value_dim, 0.0)
        state *= tl.exp(tl.load(rates + 2 * own))
        state += own_key * ((value - tl.sum(state * own_key, 0)) * tl.load(rates + 2 * own + 1))[None, :]
        tl.store(outputs + own * S.value_dim + column, tl.sum(state * query, 0), column < S.value_dim)
        if index + 1 == stored:
            tl.store(matrix, state, in_matrix)
