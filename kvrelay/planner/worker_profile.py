"""One worker's costs and capacities, from hardware presets or a running cluster. Every plan starts from these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kvrelay.errors import UnavailableError, invalid
from kvrelay.models import shape_weights
from kvrelay.models.quantization.config import served_quantization
from kvrelay.models.shape import Shape
from kvrelay.planner import hardware
from kvrelay.planner.hardware import BANDWIDTH_SHARE, FLOPS_SHARE, GPUS, LINKS, VALUE_BYTES, Devices, Link
from kvrelay.planner.simulator.cluster import HostPrices, TierPrices, WorkerPrices
from kvrelay.planner.topology import LinkOwner, Topology, topology_of
from kvrelay.results import Calibration, ClusterStatus, KVCacheDtype, Quantization, TierName, WorkerStatus
from kvrelay.routing.costs import ComputeCosts, LinkCosts
from kvrelay.routing.work import Sparsity
from kvrelay.units import format_bytes, format_rate

DEFAULT_GPU = "h100"
DEFAULT_LINK = "100gbit"
DEFAULT_DTYPE = "bfloat16"
DEFAULT_MAX_LENGTH = 131_072
"""The context length of a model whose config sets none."""


@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    """The flags that describe one worker. The rates and the memory are totals over its devices."""

    gpu: str | None = None
    devices: int | None = None
    dtype: str | None = None
    quantization: Quantization | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    enable_expert_parallel: bool = False
    flops_per_s: float | None = None
    memory_bytes_per_s: float | None = None
    memory_bytes: int | None = None
    pool_tokens: int | None = None
    adapters: tuple[Link, ...] = ()
    """The links to compare, slowest first."""
    link_per: LinkOwner = "worker"
    devices_per_host: int | None = None
    host_cache: int | None = None
    disk_cache: int | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerProfile:
    prices: WorkerPrices
    """The prices assume the slowest of `adapters`. `prices_over` gives those for another."""
    devices: int
    held_kv_copies: float = 1.0
    """Devices that share a KV head each hold a copy of it. Only one copy crosses a link."""
    adapters: tuple[Link, ...]
    """The links to compare, slowest first. Each has the rate of one adapter."""
    topology: Topology
    serve_flags: tuple[str, ...] = ()
    """The flags of `kvrelay serve` that give a worker the precision and the parallelism that were planned for."""
    measured: bool
    description: tuple[str, ...]
    """Sentences that give each figure and its source."""

    @property
    def links(self) -> list[Link]:
        """The link that a worker has with each of `adapters`."""
        return [self.topology.worker_link(adapter) for adapter in self.adapters]

    def prices_over(self, adapter: Link) -> WorkerPrices:
        byte_s = 1 / self.topology.worker_link(adapter).bytes_per_s
        return replace(self.prices, link=self.prices.link._replace(byte_s=byte_s))


def from_presets(shape: Shape, options: HardwareOptions, prompt_tokens: int) -> WorkerProfile:
    gpu = GPUS[options.gpu or DEFAULT_GPU]
    dtype = options.dtype or DEFAULT_DTYPE
    if shape.folds and options.kv_cache_dtype == "fp8":
        raise invalid("--kv-cache-dtype", "cannot be fp8 for a model with power retention")
    sizes = hardware.state_sizes(shape, dtype, options.kv_cache_dtype)
    quantization = served_quantization(shape.quantization, options.quantization)
    weights = shape_weights.weight_bytes(shape, quantization, VALUE_BYTES[dtype])
    weight_bytes = weights.total
    count = options.devices or hardware.devices_needed(weight_bytes, gpu.memory_bytes)
    if options.enable_expert_parallel and shape.experts < count:
        problem = f"needs an expert for each of a worker's {count} devices, and the model has {shape.experts}"
        raise invalid("--enable-expert-parallel", problem)
    devices = Devices(
        flops_per_s=options.flops_per_s or count * gpu.flops_per_s * FLOPS_SHARE,
        bytes_per_s=options.memory_bytes_per_s or count * gpu.bytes_per_s * BANDWIDTH_SHARE,
        memory_bytes=options.memory_bytes or count * gpu.memory_bytes,
        kv_copies=max(1, count / shape.kv_heads) if shape.kv_values else 1,
        expert_ranks=count if options.enable_expert_parallel else 1,
    )
    if weight_bytes >= devices.memory_bytes:
        problem = (
            f"the weights take {format_bytes(weight_bytes)}, and a worker has {format_bytes(devices.memory_bytes)}"
        )
        raise invalid("--memory" if options.memory_bytes else "--devices-per-worker", problem)

    weight_type = quantization.label if quantization else dtype
    flops_origin = "as given" if options.flops_per_s else f"an assumed {FLOPS_SHARE:.0%} of the peak"
    bandwidth_origin = "as given" if options.memory_bytes_per_s else f"an assumed {BANDWIDTH_SHARE:.0%} of the peak"
    adapters = options.adapters or (LINKS[DEFAULT_LINK],)
    topology = topology_of(options.link_per, count, options.devices_per_host)
    pcie = LINKS[gpu.host_link]
    host_rate = count * pcie.bytes_per_s
    local_link = pcie._replace(bytes_per_s=host_rate).costs()
    host = HostPrices(topology.workers_per_host, topology.link_per == "host", local_link)
    pools = hardware.pools(weight_bytes, sizes, devices, max(shape.max_positions or DEFAULT_MAX_LENGTH, prompt_tokens))
    return WorkerProfile(
        prices=WorkerPrices(
            compute=hardware.compute_costs(shape, weights, sizes, devices),
            sizes=sizes,
            pool_tokens=options.pool_tokens or pools.tokens,
            window_tokens=None if options.pool_tokens else pools.window_tokens,
            snapshot_slots=pools.snapshot_slots,
            link=topology.worker_link(adapters[0]).costs(),
            host=host if host.workers > 1 else None,
            tiers=_tiers(options, {"host": (0, host_rate), "disk": (0, LINKS["nvme"].bytes_per_s)}),
        ),
        devices=count,
        held_kv_copies=devices.kv_copies,
        adapters=adapters,
        topology=topology,
        serve_flags=_serve_flags(options),
        measured=False,
        description=(
            f"A worker is {count} x {gpu.name} with {format_bytes(devices.memory_bytes)}, "
            f"of which the weights take {format_bytes(weight_bytes)} in {weight_type}.",
            *_describe_experts(shape),
            *(["Its KV cache is FP8."] if options.kv_cache_dtype == "fp8" else []),
            f"It sustains {devices.flops_per_s / 1e12:,.5g} TFLOP/s ({flops_origin}) "
            f"and reads {format_bytes(devices.bytes_per_s)}/s ({bandwidth_origin}).",
            f"The preset is from {hardware.NVIDIA}.",
            *topology.describe(pcie),
        ),
    )


def from_cluster(shape: Shape, status: ClusterStatus, options: HardwareOptions) -> WorkerProfile:
    if status.ready and not status.workers:
        raise invalid("--api-key", "should be an operator's key or a metrics key, which are shown the workers' costs")
    if not (workers := [worker for worker in status.workers if worker.calibration]):
        raise UnavailableError("no worker of that cluster answers, so there is no calibration")
    first = workers[0]
    link_costs = LINKS[DEFAULT_LINK].costs()
    link = LINKS[DEFAULT_LINK]
    if links := status.links:
        rate = fmean(each.bytes_per_s for each in links)
        link = Link(f"the cluster's {links[0].transport}", rate, "measured")
        link_costs = LinkCosts(fmean(x.latency_s for x in links), 0.0, fmean(x.receiving_byte_s for x in links))
    adapters = options.adapters or (link,)
    rates = " or ".join(f"{format_rate(adapter.bytes_per_s)} ({adapter.source})" for adapter in adapters)
    defaults = {"host": (0, LINKS["pcie4"].bytes_per_s), "disk": (0, LINKS["nvme"].bytes_per_s)}
    compute, factors = _measured_costs(workers)
    sizes = hardware.state_sizes(shape, first.dtype, first.kv_cache_dtype)
    if not compute.sparsity.windowed_share:  # These workers keep every token, as the general back end does.
        sizes = replace(sizes, windowed=0, window=None)
    return WorkerProfile(
        prices=WorkerPrices(
            compute=compute,
            batch_factors=factors,
            sizes=sizes,
            pool_tokens=options.pool_tokens or min(worker.blocks_total for worker in workers) * status.block_tokens,
            link=link_costs._replace(byte_s=1 / adapters[0].bytes_per_s),
            tiers=_tiers(options, defaults | {t.name: (t.capacity_bytes, t.bytes_per_s) for t in first.tiers}),
        ),
        devices=1,
        adapters=adapters,
        topology=Topology(),
        measured=True,
        description=(
            f"The workers are those that serve {status.model} on {first.device} in {first.precision}.",
            f"It measures {1000 * factors[0] * compute.decode_s(1, 0):.3g} ms for a decode step of one request, and "
            f"{1000 * compute.prefill_s(0, 1000):,.0f} ms to prefill 1,000 tokens.",
            f"Its link carries {rates}.",
        ),
    )


def _serve_flags(options: HardwareOptions) -> tuple[str, ...]:
    flags = {"--quantization": options.quantization, "--kv-cache-dtype": options.kv_cache_dtype}
    valued = tuple(f"{flag} {value}" for flag, value in flags.items() if value not in (None, "auto"))
    return (*valued, "--enable-expert-parallel") if options.enable_expert_parallel else valued


def _describe_experts(shape: Shape) -> Iterator[str]:
    if shape.active_experts < shape.experts:
        active = shape.active_weights + shape.output_weights
        yield (
            f"A token uses {shape.active_experts} of {shape.experts} experts, or {active / 1e9:.3g} of "
            f"{shape.weights / 1e9:.3g} billion weights. A step reads only the experts that its tokens use, "
            "which they are taken to choose evenly."
        )


def _measured_costs(workers: Sequence[WorkerStatus]) -> tuple[ComputeCosts, tuple[float, ...]]:
    """Average each cost over the workers of the role that does most of that work, and so has measured it best."""

    def calibrations(role: str) -> list[Calibration]:
        chosen = [worker for worker in workers if worker.role == role] or workers
        return [worker.calibration for worker in chosen if worker.calibration]

    prefill, decode = calibrations("prefill"), calibrations("decode")
    step_s = fmean(each.step_s for each in decode)
    expert_s = fmean(each.expert_s for each in decode)
    first = decode[0]
    sparsity = Sparsity(first.window_tokens, first.windowed_share, first.active_expert_share if expert_s else 1.0)

    def extra_pass_s(each: Calibration) -> float:
        return max(0.0, each.step_s - step_s + (each.expert_s - expert_s) * sparsity.experts(each.chunk_tokens))

    costs = ComputeCosts(
        step_s=step_s,
        # A prefill step may have a larger fixed cost than a decode step. The tokens of its chunk pay the difference.
        token_s=fmean(each.token_s + extra_pass_s(each) / each.chunk_tokens for each in prefill),
        pair_s=fmean(each.pair_s for each in prefill),
        stream_s=fmean(each.stream_s for each in decode),
        context_s=fmean(each.context_s for each in decode),
        project_s=fmean(each.project_s for each in decode),
        expert_s=expert_s,
        chunk_tokens=round(fmean(each.chunk_tokens for each in prefill)),
        sparsity=sparsity,
    )
    factors = tuple(map(fmean, zip(*(each.batch_factors for each in decode), strict=True)))
    return costs, factors or WorkerPrices.batch_factors  # A server of an older release reports none.


def _tiers(options: HardwareOptions, defaults: dict[str, tuple[int, float]]) -> dict[TierName, TierPrices]:
    """Return the tiers that have any capacity. `defaults` has each tier's default size and its read rate."""
    chosen: dict[TierName, int | None] = {"host": options.host_cache, "disk": options.disk_cache}
    sizes = {name: defaults[name][0] if size is None else size for name, size in chosen.items()}
    return {
        name: TierPrices(size, LinkCosts(hardware.MESSAGE_S, 1 / defaults[name][1]))
        for name, size in sizes.items()
        if size
    }
