"""Devices and links, and what a model's work would cost on them."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.models.shape import Shape
from kvrelay.routing.costs import GPU_CHUNK_TOKENS, Compression, ComputeCosts, LinkCosts, StateSizes
from kvrelay.units import format_rate

FLOPS_SHARE = 0.5
BANDWIDTH_SHARE = 0.8
"""The parts of a device's peak rates that it is assumed to sustain."""
POOL_SHARE = 0.8
"""Of the memory that the weights leave, as a worker on a GPU takes by default."""
MOST_FOR_WEIGHTS = 0.6
"""Unless it is told how many, a worker gets devices enough for the weights to take no more of their memory."""
MESSAGE_S = 5e-4
NO_COMPRESSION = Compression(ratio=1.0, byte_s=0.0)
VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

NVIDIA = "NVIDIA's figures, as tabled in Stas Bekman's Machine Learning Engineering, compute/accelerator"


class Gpu(NamedTuple):
    """Peak figures, for dense bfloat16."""

    name: str
    flops_per_s: float
    bytes_per_s: float
    memory_bytes: float
    host_link: str
    source: str = NVIDIA


class Link(NamedTuple):
    name: str
    bytes_per_s: float
    source: str
    is_tier: bool = False
    """Whether it leads to a worker's own cache, which holds one copy of the state, and not to another worker."""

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
    """All of one worker's together, at the rates that they sustain."""

    flops_per_s: float
    bytes_per_s: float
    memory_bytes: float
    kv_copies: float = 1.0
    """Above 1 where there are more devices than K and V heads."""


def devices_needed(weight_bytes: int, memory_bytes: float) -> int:
    count = 1
    while weight_bytes > MOST_FOR_WEIGHTS * count * memory_bytes:
        count *= 2
    return count


def state_sizes(shape: Shape, value_bytes: int) -> StateSizes:
    kv, hidden = shape.kv_values * value_bytes, shape.hidden_values * value_bytes
    snapshot = shape.conv_state_values * value_bytes + shape.recurrent_values * VALUE_BYTES["float32"]
    return StateSizes(kv, hidden, value_bytes, NO_COMPRESSION, snapshot)


def pool_tokens(shape: Shape, sizes: StateSizes, devices: Devices, prompt_tokens: int) -> int:
    """Hidden states have a pool beside that of K and V wherever they are the smaller, and each prompt a snapshot."""
    spare_bytes = max(0.0, devices.memory_bytes - shape.weights * sizes.value_bytes)
    token_bytes = sizes.kv * devices.kv_copies + sizes.hidden * sizes.hidden_is_smaller + sizes.snapshot / prompt_tokens
    return int(POOL_SHARE * spare_bytes / token_bytes)


def compute_costs(shape: Shape, sizes: StateSizes, devices: Devices) -> ComputeCosts:
    """A step of one stream takes as long as reading the weights, and a whole chunk as long as its arithmetic.

    The cost model adds its parts, where a device overlaps them, so a token's price leaves out its share of the read.
    """
    step_s = shape.weights * sizes.value_bytes / devices.bytes_per_s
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
