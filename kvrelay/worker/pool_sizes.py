"""Divides a worker's spare memory among its pools: full-attention layers, windowed layers and recurrent state."""

from typing import NamedTuple

import torch

from kvrelay.cache.capacity import PoolCosts
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import SetupError
from kvrelay.models.model import Model
from kvrelay.routing.chunks import MAX_ADMITTED, default_chunk_tokens
from kvrelay.routing.costs import hidden_is_smaller
from kvrelay.settings import Settings
from kvrelay.worker.gpu_memory import compaction_bytes, default_pool_bytes, step_peak_bytes

DEFAULT_CPU_POOL_TOKENS = 32_768
"""By default, each of a CPU worker's pools has room for this many tokens. Windows let the first pool have more."""
ADAPTER_SHARE = 0.1
"""With `--lora-modules`, this share of a GPU's default pool is left for adapters."""
MIN_SNAPSHOT_SLOTS = 4
MAX_SNAPSHOT_SLOTS = {"cpu": MAX_ADMITTED + 1, "cuda": 2 * MAX_ADMITTED}
"""There is a slot for every sequence that can be admitted, and on a GPU one for a snapshot of each."""


class PoolSizes(NamedTuple):
    tokens: int
    window_tokens: int
    snapshot_slots: int

    def at_most(self, tokens: int) -> "PoolSizes":
        """Return the sizes for a worker of which some rank has room for only this many tokens."""
        if tokens >= self.tokens:
            return self
        return self._replace(tokens=tokens, window_tokens=max(1, self.window_tokens * tokens // self.tokens))


def pool_sizes(model: Model, settings: Settings, spare: int, draft_model: Model | None = None) -> PoolSizes:
    """`spare` is the device's free memory. `--pool-tokens` sets `tokens`, and the window pool follows from it."""
    max_length = settings.max_model_len or model.spec.max_positions
    costs = _pool_costs(model, max_length, draft_model)
    slot_bytes = BLOCK_TOKENS * model.pool_layout.bytes_per_token("snapshot")
    slots = _snapshot_slots(model, slot_bytes, spare)
    if slots and (slots + 1) * slot_bytes > spare:
        raise SetupError(
            f"recurrent state needs at least {slots + 1} slots of {slot_bytes >> 20} MiB, and each worker has "
            f"{max(spare, 0) >> 20} MiB beside the model; run fewer workers, or use --quantization"
        )
    spare -= (slots + 1) * slot_bytes
    wanted, token_bytes = max(DEFAULT_CPU_POOL_TOKENS, max_length), costs.bytes_of(1, 1)

    # `limit` is the memory up to which the window pool grows, so that short sequences can fill the other pool too.
    if settings.pool_tokens:
        tokens = settings.pool_tokens
        limit = spare if costs.bytes_of(tokens, costs.most_window_tokens(tokens)) <= spare else 0
    elif not token_bytes:
        tokens, limit = slots * wanted // MIN_SNAPSHOT_SLOTS, 0  # With no attention, blocks cost only bookkeeping.
    elif model.kernels.device.type == "cuda" and not model.immovable:
        share = 1 - ADAPTER_SHARE if settings.lora_modules else 1
        tokens, limit = costs.tokens_within(int(share * _gpu_pool_bytes(model, spare))), 0
    else:
        tokens = costs.tokens_within(min(wanted * token_bytes, spare // 2))
        limit = min(spare // 2, costs.bytes_of(tokens, wanted))
    tokens = tokens if settings.pool_tokens else max(tokens, 2)
    affordable = (limit - costs.bytes_of(tokens, 0)) // max(costs.window_bytes, 1)
    window_tokens = max(costs.least_window_tokens(tokens), min(costs.most_window_tokens(tokens), affordable))

    if (size := costs.bytes_of(tokens, window_tokens)) > spare:
        beside = f"the model and {slots} slots for recurrent state" if slots else "the model"
        raise SetupError(
            f"a pool of {tokens} tokens takes {size >> 20} MiB, and each worker has "
            f"{max(spare, 0) >> 20} MiB beside {beside}; lower --pool-tokens or run fewer workers"
        )
    return PoolSizes(tokens, window_tokens, slots)


def _pool_costs(model: Model, max_length: int, draft_model: Model | None) -> PoolCosts:
    full_bytes, window_bytes = model.pool_layout.bytes_per_token("kv"), model.pool_layout.bytes_per_token("window")
    kv_bytes, hidden_bytes = full_bytes + window_bytes, sum(state.bytes_per_token for state in model.hidden_states)
    if hidden_is_smaller(hidden_bytes, kv_bytes * model.slices, model.states[0].dtype.itemsize):
        full_bytes += full_bytes * hidden_bytes // (kv_bytes * model.slices)
        window_bytes += window_bytes * hidden_bytes // (kv_bytes * model.slices)
    if draft_model:  # It has the block numbers of the full-attention layers, in all of its own layers.
        full_bytes += sum(state.bytes_per_token for state in draft_model.states)
    window = model.window if model.windowed else None
    chunk_tokens = default_chunk_tokens(model.kernels.device.type, model.active_expert_share)
    return PoolCosts(full_bytes, window_bytes, window, max_length, MAX_ADMITTED, chunk_tokens)


def _snapshot_slots(model: Model, slot_bytes: int, spare: int) -> int:
    """Slots get up to a quarter of the memory, or half if no layer's state grows with the sequence."""
    if not slot_bytes:
        return 0
    budget = spare // 4 if model.pool_layout.bytes_per_token("kv") else spare // 2
    return max(MIN_SNAPSHOT_SLOTS, min(MAX_SNAPSHOT_SLOTS[model.kernels.device.type], budget // slot_bytes))


def _gpu_pool_bytes(model: Model, spare: int) -> int:
    weights = torch.cuda.memory_allocated()
    size = default_pool_bytes(spare - compaction_bytes(model), step_peak_bytes(model), weights, model.replayable)
    torch.cuda.empty_cache()
    return size
