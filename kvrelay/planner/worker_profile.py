"""What a plan rests on: one worker's prices, from presets or from a running cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kvrelay.errors import UnavailableError, invalid
from kvrelay.models.shape import Shape
from kvrelay.planner import hardware
from kvrelay.planner.hardware import BANDWIDTH_SHARE, FLOPS_SHARE, GPUS, LINKS, VALUE_BYTES, Devices, Link
from kvrelay.planner.simulator.cluster import TierPrices, WorkerPrices
from kvrelay.results import Calibration, ClusterStatus, TierName, WorkerStatus
from kvrelay.routing.costs import ComputeCosts, LinkCosts
from kvrelay.units import format_bytes, format_rate

DEFAULT_GPU, DEFAULT_LINK, DEFAULT_DTYPE = "h100", "100gbit", "bfloat16"


@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    """What the user said of a worker. The rates and the memory are of all of its devices together."""

    gpu: str | None = None
    devices: int | None = None
    dtype: str | None = None
    flops_per_s: float | None = None
    memory_bytes_per_s: float | None = None
    memory_bytes: int | None = None
    pool_tokens: int | None = None
    link: Link | None = None
    host_cache: int | None = None
    disk_cache: int | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerProfile:
    prices: WorkerPrices
    devices: int
    link: Link
    measured: bool
    description: tuple[str, ...]
    """Each figure, and where it came from."""


def from_presets(shape: Shape, choices: HardwareOptions, prompt_tokens: int) -> WorkerProfile:
    gpu, dtype = GPUS[choices.gpu or DEFAULT_GPU], choices.dtype or DEFAULT_DTYPE
    sizes = hardware.state_sizes(shape, VALUE_BYTES[dtype])
    weight_bytes = shape.weights * sizes.value_bytes
    count = choices.devices or hardware.devices_needed(weight_bytes, gpu.memory_bytes)
    devices = Devices(
        flops_per_s=choices.flops_per_s or count * gpu.flops_per_s * FLOPS_SHARE,
        bytes_per_s=choices.memory_bytes_per_s or count * gpu.bytes_per_s * BANDWIDTH_SHARE,
        memory_bytes=choices.memory_bytes or count * gpu.memory_bytes,
        kv_copies=max(1, count / shape.kv_heads) if shape.kv_values else 1,
    )
    if weight_bytes >= devices.memory_bytes:
        problem = (
            f"the weights take {format_bytes(weight_bytes)}, and a worker has {format_bytes(devices.memory_bytes)}"
        )
        raise invalid("--memory" if choices.memory_bytes else "--devices-per-worker", problem)

    flops_origin, reading_origin = (
        "as given" if given else f"an assumed {share:.0%} of the peak"
        for given, share in ((choices.flops_per_s, FLOPS_SHARE), (choices.memory_bytes_per_s, BANDWIDTH_SHARE))
    )
    link, host_rate = choices.link or LINKS[DEFAULT_LINK], count * LINKS[gpu.host_link].bytes_per_s
    return WorkerProfile(
        prices=WorkerPrices(
            compute=hardware.compute_costs(shape, sizes, devices),
            sizes=sizes,
            pool_tokens=choices.pool_tokens or hardware.pool_tokens(shape, sizes, devices, prompt_tokens),
            link=link.costs(devices.kv_copies),
            kv_copies=devices.kv_copies,
            tiers=_tiers(choices, {"host": (0, host_rate), "disk": (0, LINKS["nvme"].bytes_per_s)}),
        ),
        devices=count,
        link=link,
        measured=False,
        description=(
            f"A worker is {count} x {gpu.name} with {format_bytes(devices.memory_bytes)}, "
            f"of which the weights take {format_bytes(weight_bytes)} in {dtype}.",
            f"It sustains {devices.flops_per_s / 1e12:,.5g} TFLOP/s ({flops_origin}) "
            f"and reads {format_bytes(devices.bytes_per_s)}/s ({reading_origin}).",
            f"The preset is from {gpu.source}.",
        ),
    )


def from_cluster(shape: Shape, status: ClusterStatus, choices: HardwareOptions) -> WorkerProfile:
    if status.ready and not status.workers:
        raise invalid("--api-key", "should be an operator's key or a metrics key, which are shown the workers' prices")
    if not (workers := [worker for worker in status.workers if worker.calibration]):
        raise UnavailableError("no worker of that cluster answers, so there is no calibration")
    first, link_costs = workers[0], LINKS[DEFAULT_LINK].costs()
    link = choices.link or LINKS[DEFAULT_LINK]
    if links := status.links:
        rate = fmean(each.bytes_per_s for each in links)
        link = choices.link or Link(f"the cluster's {links[0].transport}", rate, "measured")
        link_costs = LinkCosts(fmean(x.latency_s for x in links), 0.0, fmean(x.receiving_byte_s for x in links))
    usual = {"host": (0, LINKS["pcie4"].bytes_per_s), "disk": (0, LINKS["nvme"].bytes_per_s)}
    compute = _measured_costs(workers)
    return WorkerProfile(
        prices=WorkerPrices(
            compute=compute,
            sizes=hardware.state_sizes(shape, VALUE_BYTES[first.dtype]),
            pool_tokens=choices.pool_tokens or min(worker.blocks_total for worker in workers) * status.block_tokens,
            link=link_costs._replace(byte_s=1 / link.bytes_per_s),
            tiers=_tiers(choices, usual | {t.name: (t.capacity_bytes, t.bytes_per_s) for t in first.tiers}),
        ),
        devices=1,
        link=link,
        measured=True,
        description=(
            f"The workers are those that serve {status.model} on {first.device} in {first.dtype}.",
            f"It measures {1000 * compute.decode_s(1, 0):.3g} ms for a step of one stream, and "
            f"{1000 * compute.prefill_s(0, 1000):,.0f} ms for 1,000 prompt tokens.",
            f"Its link carries {format_rate(link.bytes_per_s)} ({link.source}).",
        ),
    )


def _measured_costs(workers: Sequence[WorkerStatus]) -> ComputeCosts:
    """Each price comes from the role that does most of that work, and so has measured it best."""

    def mean(price: str, role: str) -> float:
        calibrations: list[Calibration | None] = [worker.calibration for worker in workers if worker.role == role]
        return fmean(getattr(each, price) for each in calibrations or [worker.calibration for worker in workers])

    return ComputeCosts(
        step_s=mean("step_s", "decode"),
        token_s=mean("token_s", "prefill"),
        pair_s=mean("pair_s", "prefill"),
        stream_s=mean("stream_s", "decode"),
        context_s=mean("context_s", "decode"),
        project_s=mean("project_s", "decode"),
        chunk_tokens=round(mean("chunk_tokens", "prefill")),
    )


def _tiers(choices: HardwareOptions, usual: dict[str, tuple[int, float]]) -> dict[TierName, TierPrices]:
    """`usual` has each tier's size where none was chosen, and its rate."""
    chosen: dict[TierName, int | None] = {"host": choices.host_cache, "disk": choices.disk_cache}
    sizes = {name: usual[name][0] if size is None else size for name, size in chosen.items()}
    return {
        name: TierPrices(size, LinkCosts(hardware.MESSAGE_S, 1 / usual[name][1]))
        for name, size in sizes.items()
        if size
    }
