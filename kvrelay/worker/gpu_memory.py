"""Decides how much of a GPU's free memory the KV cache gets."""

import torch

from kvrelay.cache.keys import blocks_for
from kvrelay.cache.recipe import SEGMENT_TOKENS
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import Span
from kvrelay.kernels.sampling import SamplingState
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import Model
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import GPU_CHUNK_TOKENS

LEAST_POOL_BYTES = 64 << 20
OUTSIDE_STEPS_BYTES = 1 << 30
"""Links' buffers, compiled kernels, NCCL and the graphs themselves take up to about this much."""
TORCH_ATTENTION_SHARE = 0.15
"""Attention in plain torch takes memory that grows with the context, so those models leave this share free too."""


def step_peak_bytes(model: Model) -> int:
    """Run the largest step on this rank alone, and return the memory that it took at its peak, sampling included."""
    chunk = min(GPU_CHUNK_TOKENS, model.spec.max_positions)
    # The general back end runs one sequence at a time, so only their logits add up.
    streams = MAX_ADMITTED - 1 if model.backend == "tuned" else 0
    pages = model.new_store(model.states, blocks_for(chunk)).layers + model.new_store(model.snapshot_states, 1).layers
    spans = [Span(range(blocks_for(chunk)), 0, chunk), *[Span([0], 0, 1)] * streams]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    state = SamplingState(MAX_ADMITTED, model.spec.vocab_size, model.kernels.device)
    model.without_ranks().forward([0] * (chunk + streams), spans, pages, range(len(spans)))
    slots = torch.arange(MAX_ADMITTED, dtype=torch.int32, device=model.kernels.device)
    model.kernels.sample(torch.zeros_like(state.biases), slots, slots, state)
    return int(torch.cuda.max_memory_allocated() - before)


def compaction_bytes(model: Model) -> int:
    """Return what a segment holds while it is built: the KV cache of two passes over it, and its reference queries."""
    if model.cannot_compact or not isinstance(model, Decoder):
        return 0
    spec = model.spec
    query_bytes = len(spec.layers) * (spec.heads + spec.kv_heads) * spec.head_dim * model.kernels.dtype.itemsize
    return SEGMENT_TOKENS * (2 * sum(state.bytes_per_token for state in model.states) + query_bytes)


def kept_from_adapters(model: Model) -> int:
    """Return the free memory that steps need, and that LoRA adapters must therefore leave."""
    if model.kernels.device.type != "cuda" or not isinstance(model, Decoder):
        return 0
    try:
        return step_peak_bytes(model) + compaction_bytes(model)
    except torch.OutOfMemoryError:  # With --pool-tokens, a worker may still start and serve smaller steps.
        return int(torch.cuda.mem_get_info()[1])


def default_pool_bytes(spare_bytes: int, peak_bytes: int, weight_bytes: int, replayable: bool) -> int:
    """Leave room for a step, and for a second copy of the weights during an update if that takes at most a third."""
    # Graphs keep a memory pool of their own, beside that of eager steps.
    graphs_or_attention = peak_bytes if replayable else int(TORCH_ATTENTION_SHARE * spare_bytes)
    reserved = OUTSIDE_STEPS_BYTES + peak_bytes + graphs_or_attention
    usable = spare_bytes - reserved
    if usable < LEAST_POOL_BYTES:
        raise SetupError(
            f"each worker has {max(spare_bytes, 0) >> 20} MiB of GPU memory beside the model, and its steps may need "
            f"{reserved >> 20} MiB, which leaves no room for a KV cache; use tensor parallelism or fewer workers, or "
            "choose the size yourself with --pool-tokens"
        )
    return usable - weight_bytes if 3 * weight_bytes <= usable else usable
