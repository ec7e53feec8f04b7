"""Presets for GPUs and links, and a roofline model of a model's costs on them."""

from dataclasses import dataclass
from math import log, sqrt
from typing import NamedTuple

from kvrelay.cache.capacity import PoolCosts
from kvrelay.cache.windows import SlidingWindow, Window, folded_window
from kvrelay.models.shape import Shape
from kvrelay.models.shape_weights import WeightBytes
from kvrelay.planner.simulator.cluster import MAX_SNAPSHOT_SLOTS
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import GPU_CHUNK_TOKENS, NO_COMPRESSION, ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.work import Sparsity
from kvrelay.units import format_rate

FLOPS_SHARE = 0.5
BANDWIDTH_SHARE = 0.8
"""The shares of a device's peak rates that it is assumed to sustain."""
POOL_SHARE = 0.8
"""The KV cache pool's share of the memory that the weights leave. This is a GPU worker's default."""
SNAPSHOT_SHARE = 0.25
"""Recurrent state gets up to this share of that memory first, or twice as much if no layer has full attention."""
MIN_SNAPSHOT_SLOTS = 4
MAX_WEIGHTS_SHARE = 0.6
"""By default, a worker gets enough devices that the weights take at most this share of their memory."""
MESSAGE_S = 5e-4
RECURRENT_FLOPS = 6
"""A token takes this many FLOPs for each value of recurrent state: two products with it, and one update."""
VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1}

NVIDIA = "NVIDIA's figures, as tabled in Stas Bekman's Machine Learning Engineering, compute/accelerator"


class Gpu(NamedTuple):
    """A GPU's peak figures, for dense bfloat16."""

    name: str
    flops_per_s: float
    bytes_per_s: float
    memory_bytes: float
    host_link: str


class Link(NamedTuple):
    name: str
    bytes_per_s: float
    source: str

    def costs(self) -> LinkCosts:
        return LinkCosts(MESSAGE_S, 1 / self.bytes_per_s)


def network(bytes_per_s: float) -> Link:
    return Link(f"a {format_rate(bytes_per_s)} network", bytes_per_s, "its line rate")


GPUS = {
    "a100": Gpu("A100 SXM", 312e12, 2.0e12, 80e9, "pcie4"),
    "h100": Gpu("H100 SXM", 989e12, 3.35e12, 80e9, "pcie5"),
    "h200": Gpu("H200 SXM", 989e12, 4.8e12, 141e9, "pcie5"),
}
LINKS = {
    **{f"{rate}gbit": network(rate * 1e9 / 8) for rate in (10, 25, 100, 200, 400)},
    "nvme": Link("an NVMe drive", 7.45e9, "a Samsung 990 PRO's rated sequential read"),
    "pcie4": Link("PCIe 4.0 x16", 16 * 16e9 * 128 / 130 / 8, "16 lanes of 16 GT/s, coded 128b/130b"),
    "pcie5": Link("PCIe 5.0 x16", 16 * 32e9 * 128 / 130 / 8, "16 lanes of 32 GT/s, coded 128b/130b"),
}


@dataclass(frozen=True)
class Devices:
    """The totals over one worker's devices, at their sustained rates."""

    flops_per_s: float
    bytes_per_s: float
    memory_bytes: float
    kv_copies: float = 1.0
    """How many times the KV cache is replicated. It is above 1 if there are more devices than KV heads."""
    expert_ranks: int = 1
    """Under expert parallelism, this many devices each hold whole experts. Otherwise each has a part of every one."""


def devices_needed(weight_bytes: int, memory_bytes: float) -> int:
    count = 1
    while weight_bytes > MAX_WEIGHTS_SHARE * count * memory_bytes:
        count *= 2
    return count


def state_sizes(shape: Shape, dtype: str, kv_cache_dtype: str = "auto") -> StateSizes:
    value_bytes = VALUE_BYTES[dtype]
    kv_value_bytes = VALUE_BYTES.get(kv_cache_dtype, value_bytes)
    kv = shape.kv_values * kv_value_bytes
    hidden = shape.hidden_values * value_bytes
    snapshot = shape.conv_state_values * value_bytes + shape.recurrent_values * VALUE_BYTES["float32"]
    window: Window | None = SlidingWindow(shape.sliding_window) if shape.sliding_window else None
    if shape.folds:
        window = folded_window(snapshot, kv, shape.switch_over_seq_len)
    return StateSizes(
        kv=kv,
        hidden=hidden,
        value_bytes=kv_value_bytes,
        compression=NO_COMPRESSION,
        snapshot=snapshot + shape.padding_values * VALUE_BYTES["float32"],
        hidden_value_bytes=value_bytes,
        windowed=shape.windowed_values * kv_value_bytes,
        window=window,
    )


class Pools(NamedTuple):
    tokens: int
    window_tokens: int
    snapshot_slots: int


def pools(weight_bytes: int, sizes: StateSizes, devices: Devices, max_length: int) -> Pools:
    """Divide the memory that the weights leave as a GPU worker does. Hidden states count if they are the smaller."""
    spare_bytes, slots = max(0.0, devices.memory_bytes - weight_bytes), 0
    if sizes.snapshot:
        share = SNAPSHOT_SHARE if sizes.kv > sizes.windowed else 2 * SNAPSHOT_SHARE
        slots = max(MIN_SNAPSHOT_SLOTS, min(MAX_SNAPSHOT_SLOTS, int(share * spare_bytes / sizes.snapshot)))
        spare_bytes = max(0.0, spare_bytes - slots * sizes.snapshot)
    if not sizes.kv:
        return Pools(slots * max_length // MIN_SNAPSHOT_SLOTS, 0, slots)
    token_bytes = round(sizes.kv * devices.kv_copies) + (sizes.hidden if sizes.hidden_is_smaller else 0)
    window_bytes = token_bytes * sizes.windowed // sizes.kv
    window = sizes.resume_rule.window
    costs = PoolCosts(token_bytes - window_bytes, window_bytes, window, max_length, MAX_ADMITTED, GPU_CHUNK_TOKENS)
    tokens = costs.tokens_within(int(POOL_SHARE * spare_bytes))
    return Pools(tokens, costs.least_window_tokens(tokens), slots)


def compute_costs(shape: Shape, weights: WeightBytes, sizes: StateSizes, devices: Devices) -> ComputeCosts:
    """Return costs at which a decode step of one request is memory-bound and a full prefill chunk is compute-bound.

    The cost model adds the time to read the weights to the arithmetic, but a GPU overlaps the two. A token's cost
    therefore leaves out its share of the read. Quantized weights shorten the read, and not the arithmetic.
    """
    sparsity = Sparsity(
        window_tokens=sizes.window.most_tokens if sizes.window else 0,
        windowed_share=sizes.windowed / sizes.kv if sizes.kv else 1.0,
        active_expert_share=shape.active_experts / shape.experts if shape.experts else 1.0,
    )
    all_weights_s = weights.total / devices.bytes_per_s
    unread_s = weights.experts * (1 - _first_row_expert_share(shape, devices.expert_ranks)) / devices.bytes_per_s
    step_s = all_weights_s - unread_s
    expert_s = unread_s / (1 - sparsity.active_expert_share) if unread_s else 0.0
    # Power retention's state is priced as the context of a window, since a short sequence has none.
    recurrent_values, snapshot = (0, 0) if shape.folds else (shape.recurrent_values, sizes.snapshot)
    arithmetic_s = (2 * shape.active_weights + RECURRENT_FLOPS * recurrent_values) / devices.flops_per_s
    token_s = max(arithmetic_s - all_weights_s / GPU_CHUNK_TOKENS, arithmetic_s / 20)
    return ComputeCosts(
        step_s=step_s,
        token_s=token_s,
        pair_s=shape.prefill_pair_flops / devices.flops_per_s,
        # A stream reads and writes its recurrent state in every step.
        stream_s=token_s + 2 * shape.output_weights / devices.flops_per_s + 2 * snapshot / devices.bytes_per_s,
        context_s=max(
            sizes.kv * devices.kv_copies / devices.bytes_per_s, shape.decode_pair_flops / devices.flops_per_s
        ),
        project_s=2 * shape.projection_weights / devices.flops_per_s,
        expert_s=expert_s,
        chunk_tokens=GPU_CHUNK_TOKENS,
        sparsity=sparsity,
    )


def _first_row_expert_share(shape: Shape, ranks: int) -> float:
    """Return the share of its experts that the busiest rank reads for one token. The other ranks wait for it."""
    if not shape.experts:
        return 1.0
    mean = shape.active_experts / ranks
    # The largest of n counts is about sqrt(2 ln n) standard deviations above their mean.
    busiest = min(max(1.0, mean + sqrt(2 * log(ranks) * mean * (1 - 1 / ranks))), shape.active_experts)
    return min(1.0, busiest * ranks / shape.experts)
