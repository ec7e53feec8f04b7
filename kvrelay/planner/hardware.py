"""Presets for GPUs and links, and a roofline model of a model's costs on them."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.models.shape import Shape
from kvrelay.routing.costs import GPU_CHUNK_TOKENS, NO_COMPRESSION, ComputeCosts, LinkCosts, StateSizes
from kvrelay.units import format_rate

FLOPS_SHARE = 0.5
BANDWIDTH_SHARE = 0.8
"""The shares of a device's peak rates that it is assumed to sustain."""
POOL_SHARE = 0.8
"""The KV cache pool's share of the memory that the weights leave. This is a GPU worker's default."""
MAX_WEIGHTS_SHARE = 0.6
"""By default, a worker gets enough devices that the weights take at most this share of their memory."""
MESSAGE_S = 5e-4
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
    is_tier: bool = False
    """Whether the link leads to a worker's own cache tier, which holds one copy of the KV cache, and not to a peer."""

    def costs(self, copies: float = 1.0) -> LinkCosts:
        return LinkCosts(MESSAGE_S, copies / self.bytes_per_s)


def network(bytes_per_s: float) -> Link:
    return Link(f"a {format_rate(bytes_per_s)} network", bytes_per_s, "its line rate")


GPUS = {
    "a100": Gpu("A100 SXM", 312e12, 2.0e12, 80e9, "pcie4"),
    "h100": Gpu("H100 SXM", 989e12, 3.35e12, 80e9, "pcie5"),
    "h200": Gpu("H200 SXM", 989e12, 4.8e12, 141e9, "pcie5"),
}
LINKS = {
    **{f"{rate}gbit": network(rate * 1e9 / 8) for rate in (10, 25, 100, 200, 400)},
    "nvme": Link("an NVMe drive", 7.45e9, "a Samsung 990 PRO's rated sequential read", is_tier=True),
    "pcie4": Link("PCIe 4.0 x16", 16 * 16e9 * 128 / 130 / 8, "16 lanes of 16 GT/s, coded 128b/130b", is_tier=True),
    "pcie5": Link("PCIe 5.0 x16", 16 * 32e9 * 128 / 130 / 8, "16 lanes of 32 GT/s, coded 128b/130b", is_tier=True),
}


@dataclass(frozen=True)
class Devices:
    """The totals over one worker's devices, at their sustained rates."""

    flops_per_s: float
    bytes_per_s: float
    memory_bytes: float
    kv_copies: float = 1.0
    """How many times the KV cache is replicated. It is above 1 if there are more devices than KV heads."""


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
    return StateSizes(kv, hidden, kv_value_bytes, NO_COMPRESSION, snapshot, hidden_value_bytes=value_bytes)


def pool_tokens(weight_bytes: int, sizes: StateSizes, devices: Devices, prompt_tokens: int) -> int:
    """Return the pool's capacity. It also holds each prompt's snapshot, and hidden states if they are the smaller."""
    spare_bytes = max(0.0, devices.memory_bytes - weight_bytes)
    hidden_bytes = sizes.hidden if sizes.hidden_is_smaller else 0
    token_bytes = sizes.kv * devices.kv_copies + hidden_bytes + sizes.snapshot / prompt_tokens
    return int(POOL_SHARE * spare_bytes / token_bytes)


def compute_costs(shape: Shape, weight_bytes: int, sizes: StateSizes, devices: Devices) -> ComputeCosts:
    """Return costs at which a decode step of one request is memory-bound and a full prefill chunk is compute-bound.

    The cost model adds the time to read the weights to the arithmetic, but a GPU overlaps the two. A token's cost
    therefore leaves out its share of the read. Quantized weights shorten the read, and not the arithmetic.
    """
    step_s = weight_bytes / devices.bytes_per_s
    arithmetic_s = 2 * shape.active_weights / devices.flops_per_s
    token_s = max(arithmetic_s - step_s / GPU_CHUNK_TOKENS, arithmetic_s / 20)
    return ComputeCosts(
        step_s=step_s,
        token_s=token_s,
        pair_s=shape.prefill_pair_flops / devices.flops_per_s,
        stream_s=token_s + 2 * shape.output_weights / devices.flops_per_s,
        context_s=max(
            sizes.kv * devices.kv_copies / devices.bytes_per_s, shape.decode_pair_flops / devices.flops_per_s
        ),
        project_s=2 * shape.projection_weights / devices.flops_per_s,
        chunk_tokens=GPU_CHUNK_TOKENS,
    )
