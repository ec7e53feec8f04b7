from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec
import typer

from kvrelay.cli.flags import AsJson, Plot, Server, check_plot, check_scales, parse_flag, print_json, with_server
from kvrelay.cli.reading import read_lines
from kvrelay.cli.status import TIMEOUT_S
from kvrelay.errors import invalid
from kvrelay.progress import say
from kvrelay.results import ClusterStatus, KVCacheDtype, Quantization
from kvrelay.terminal import show
from kvrelay.units import format_rate, parse_rate, parse_seconds, parse_size

if TYPE_CHECKING:
    from kvrelay.planner.comparison import Comparison
    from kvrelay.planner.hardware import Link
    from kvrelay.planner.link_comparison import LinkComparison
    from kvrelay.planner.simulator.cluster import Cluster
    from kvrelay.planner.simulator.traffic import Traffic
    from kvrelay.planner.worker_profile import WorkerProfile

Amount = TypeVar("Amount", int, float)

PROMPT_TOKENS = 8192
TTFT_SLO = "5s"
TPOT_SLO = "50ms"
THRESHOLD_TOKENS = 1000
MAX_AMOUNT = 10**18
MAX_LINKS = 6


def _worker(help_text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="One worker", **options)


def _network(help_text: str, **options: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Network", **options)


def _trace(help_text: str, **options: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Simulation", **options)


@with_server
def plan(
    server: Server,
    model: Annotated[str, typer.Argument(help="A name on the hub, a folder, or a built-in shape such as llama-3-70b.")],
    prompt_tokens: Annotated[int | None, typer.Option(help="Default: 8192.", min=1, max=10**8)] = None,
    gpu: Annotated[Literal["a100", "h100", "h200"] | None, _worker("Default: h100.", case_sensitive=False)] = None,
    devices_per_worker: Annotated[
        int | None, _worker("Default: enough to leave room for KV cache.", min=1, max=4096)
    ] = None,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"] | None, _worker("Of the weights and KV cache.")] = None,
    quantization: Annotated[Quantization | None, _worker("Of the weights. A quantized checkpoint needs none.")] = None,
    kv_cache_dtype: Annotated[KVCacheDtype | None, _worker("Default: auto, which is --dtype.")] = None,
    enable_expert_parallel: Annotated[
        bool, _worker("Its devices hold whole experts.", "--enable-expert-parallel")
    ] = False,
    tflops: Annotated[float | None, _worker("Sustained TFLOP/s, summed over its devices.")] = None,
    memory_bandwidth: Annotated[str | None, _worker("Sustained and summed, such as 2.7TB/s.", metavar="RATE")] = None,
    memory: Annotated[str | None, _worker("Summed over its devices, such as 80GB.", metavar="SIZE")] = None,
    pool_tokens: Annotated[int | None, _worker("Its KV cache capacity in tokens.", min=1, max=MAX_AMOUNT)] = None,
    host_cache: Annotated[str | None, _worker("Its KV cache in host memory, such as 256GB.", metavar="SIZE")] = None,
    disk_cache: Annotated[str | None, _worker("Its KV cache on an NVMe drive.", metavar="SIZE")] = None,
    link: Annotated[
        list[str] | None,
        _network("A rate (100Gbit), pcie4 or pcie5. To compare several, repeat it or use commas.", metavar="RATE"),
    ] = None,
    link_per: Annotated[
        Literal["worker", "gpu", "host"] | None,
        _network("What has one link of that rate. Default: worker.", case_sensitive=False),
    ] = None,
    devices_per_host: Annotated[
        int | None, _network("With --link-per gpu or host. Default: 8.", min=1, max=4096)
    ] = None,
    trace: Annotated[Path | None, _trace("A trace of requests to replay.", metavar="FILE")] = None,
    devices: Annotated[int | None, _trace("The number of devices in the whole cluster.", min=1, max=65_536)] = None,
    prefill: Annotated[int | None, _trace("Use this many prefill workers, and try no other ratio.", min=0)] = None,
    ttft_slo: Annotated[str | None, _trace(f"The SLO for TTFT. Default: {TTFT_SLO}.", metavar="TIME")] = None,
    tpot_slo: Annotated[str | None, _trace(f"The SLO for TPOT. Default: {TPOT_SLO}.", metavar="TIME")] = None,
    time_scale: Annotated[float | None, _trace("Multiply the trace's times by this, and try no other load.")] = None,
    length_scale: Annotated[float | None, _trace("Multiplies the trace's lengths.")] = None,
    requests: Annotated[int | None, _trace("Use only this many requests from the trace's start.", min=1)] = None,
    threshold_tokens: Annotated[
        int | None, _trace(f"The threshold policy disaggregates longer prompts. Default: {THRESHOLD_TOKENS}.", min=0)
    ] = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Estimate whether disaggregation and prefix caching pay, on preset hardware or with --address on a cluster."""
    from kvrelay.bench.load.traces import parse_trace
    from kvrelay.bench.load.workload import scaled
    from kvrelay.models.shape import find_shape
    from kvrelay.planner.simulator.cluster import Cluster
    from kvrelay.planner.simulator.traffic import paged
    from kvrelay.planner.worker_profile import HardwareOptions, from_cluster, from_presets
    from kvrelay.routing.views import SLOs

    server = server.from_command_line()  # KVRELAY_ADDRESS is for the client commands, and may serve another model.
    scales = {"--time-scale": time_scale, "--length-scale": length_scale}
    check_scales(scales | {"--tflops": tflops})
    if not trace:
        simulation = {"--devices": devices, "--prefill": prefill, "--ttft-slo": ttft_slo, "--tpot-slo": tpot_slo}
        _refuse(simulation | scales | {"--requests": requests, "--threshold-tokens": threshold_tokens}, "needs --trace")
    if server.address:
        presets = {"--gpu": gpu, "--devices-per-worker": devices_per_worker, "--dtype": dtype, "--tflops": tflops}
        presets["--enable-expert-parallel"] = enable_expert_parallel or None
        memories = {"--memory-bandwidth": memory_bandwidth, "--memory": memory}
        precisions = {"--quantization": quantization, "--kv-cache-dtype": kv_cache_dtype}
        hosts = {"--link-per": None if link_per == "worker" else link_per, "--devices-per-host": devices_per_host}
        _refuse(presets | precisions | memories | hosts, "is for presets, and --address names a cluster to measure")
    if link_per in (None, "worker"):
        _refuse({"--devices-per-host": devices_per_host}, "needs --link-per gpu or --link-per host")
    adapters = _links(link or [])
    if len(adapters) > 1:
        _refuse({"--threshold-tokens": threshold_tokens}, "is for comparing policies, which takes one --link")
    check_plot(plot)
    options = HardwareOptions(
        gpu=gpu,
        devices=devices_per_worker,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype or "auto",
        enable_expert_parallel=enable_expert_parallel,
        flops_per_s=tflops and tflops * 1e12,
        memory_bytes_per_s=_amount("--memory-bandwidth", memory_bandwidth, parse_rate),
        memory_bytes=_amount("--memory", memory, parse_size),
        pool_tokens=pool_tokens,
        adapters=adapters,
        link_per=link_per or "worker",
        devices_per_host=devices_per_host,
        host_cache=_amount("--host-cache", host_cache, parse_size, least=0),
        disk_cache=_amount("--disk-cache", disk_cache, parse_size, least=0),
    )
    slos = SLOs(
        _amount("--ttft-slo", TTFT_SLO if ttft_slo is None else ttft_slo, parse_seconds, least=1e-6),
        _amount("--tpot-slo", TPOT_SLO if tpot_slo is None else tpot_slo, parse_seconds, least=1e-6),
    )

    shape = find_shape(model)
    tokens = prompt_tokens or min(PROMPT_TOKENS, shape.max_positions or PROMPT_TOKENS)
    status = _status(server)
    profile = from_cluster(shape, status, options) if status else from_presets(shape, options, tokens)
    comparison = None
    longest = prompt_tokens or 0
    if trace:
        workers = _count_workers(devices or (len(status.workers) if status else None), profile.devices, prefill)
        traffic = paged(scaled(parse_trace(read_lines(trace), str(trace), requests), length_scale or 1, 1))
        longest = max(longest, *(arrival.prompt_tokens + arrival.output_tokens for arrival in traffic.arrivals))
        threshold = THRESHOLD_TOKENS if threshold_tokens is None else threshold_tokens
        cluster = Cluster(worker=profile.prices, workers=workers, prefill=0, slos=slos, threshold_tokens=threshold)
        comparison = _simulate(traffic, cluster, profile, prefill, time_scale)

    caveats = list(shape.caveats)
    if status and Path(status.model).name.lower() != Path(model).name.lower():
        caveats.append(f"The costs were measured with {status.model}, and hold only if that is the same model.")
    if longest > (shape.max_positions or MAX_AMOUNT):
        caveats.append(f"The model takes {shape.max_positions:,} tokens, and is modelled as if it took {longest:,}.")
    if len(adapters) > 1 and not trace:
        caveats.append("These times are for idle links. Add --trace and --devices to find the slowest that suffices.")
    _show(model, profile, tokens, comparison, caveats, plot, as_json)


def _refuse(flags: dict[str, Any], problem: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise invalid(flag, problem)


def _amount(flag: str, text: str | None, parse: Callable[[str], Amount], least: float = 1) -> Amount | None:
    if text is None:
        return None
    amount = parse_flag(flag, text, parse)
    if not least <= amount <= MAX_AMOUNT:
        raise invalid(flag, f"{text!r:.80} is too {'small' if amount < least else 'large'}")
    return amount


def _links(flags: list[str]) -> tuple["Link", ...]:
    """Return the links of every --link, slowest first."""
    texts = [text for flag in flags for text in flag.split(",")]
    if len(texts) > MAX_LINKS:
        raise invalid("--link", f"takes at most {MAX_LINKS} rates, and was given {len(texts)}")
    links = sorted(map(_link, texts), key=lambda link: link.bytes_per_s)
    for slower, faster in pairwise(format_rate(link.bytes_per_s) for link in links):
        if slower == faster:
            raise invalid("--link", f"names {slower} twice")
    return tuple(links)


def _link(text: str) -> "Link":
    from kvrelay.planner.hardware import LINKS, network

    if preset := LINKS.get(text.strip().lower()):
        return preset
    rate = _amount("--link", text, parse_rate) or 0
    same = next((link for link in LINKS.values() if link.bytes_per_s == rate), None)
    return same or network(rate)._replace(source="as given")


def _status(server: Server) -> ClusterStatus | None:
    if not server.address:
        return None
    with server.client() as client:
        return client.status(timeout=TIMEOUT_S)


def _count_workers(devices: int | None, per_worker: int, prefill: int | None) -> int:
    if devices is None:
        raise invalid("--devices", "is needed with --trace: how many the whole cluster has")
    if devices % per_worker:
        problem = f"{devices} is no multiple of a worker's {per_worker}; --devices-per-worker changes that"
        raise invalid("--devices", problem)
    if prefill is not None and prefill >= devices // per_worker:
        raise invalid("--prefill", f"{prefill} leaves none of the {devices // per_worker} workers to decode")
    return devices // per_worker


def _simulate(
    traffic: "Traffic", cluster: "Cluster", profile: "WorkerProfile", prefill: int | None, time_scale: float | None
) -> "Comparison | LinkComparison":
    """Compare the policies over one link, or several links under kvrelay's own policy."""
    from kvrelay.planner.comparison import compare
    from kvrelay.planner.link_comparison import compare_links

    if len(profile.adapters) == 1:
        counts = range(1, cluster.workers) if prefill is None else range(max(prefill, 1), prefill + 1)
        _announce(traffic, cluster, searching=time_scale is None)
        return compare(traffic, cluster, counts, time_scale, lambda result: say(f"Did {result.policy}"))

    def on_progress(link: "Link", step: str) -> None:
        say(f"{format_rate(link.bytes_per_s)}: {step}")

    if cluster.workers <= profile.topology.workers_per_host:
        whole = "one worker" if cluster.workers == 1 else "one host"
        raise invalid("--link", f"has no rates to compare, since a cluster of {whole} sends nothing over the network")
    counts = range(cluster.workers) if prefill is None else range(prefill, prefill + 1)
    _announce(traffic, cluster, searching=time_scale is None)
    return compare_links(traffic, cluster, profile, counts, time_scale, on_progress)


def _announce(traffic: "Traffic", cluster: "Cluster", searching: bool) -> None:
    if searching and not traffic.per_s:
        raise invalid("--trace", "has all of its requests at one instant, so no rate can be found; add --time-scale 1")
    wait = "; the search replays them some dozens of times, which can take minutes" if searching else ""
    say(f"Simulating {len(traffic.arrivals):,} requests on {cluster.workers:,} workers{wait}")


def _show(
    model: str,
    profile: "WorkerProfile",
    tokens: int,
    comparison: "Comparison | LinkComparison | None",
    caveats: list[str],
    plot: Path | None,
    as_json: bool,
) -> None:
    from kvrelay.planner.display import print_comparison, print_estimate, print_links
    from kvrelay.planner.estimate import estimate
    from kvrelay.planner.link_comparison import LinkComparison
    from kvrelay.planner.link_summary import summarize_links
    from kvrelay.planner.summary import summarize_comparison, summarize_estimate

    figures = estimate(profile, tokens)
    summary = list(summarize_estimate(figures, profile))
    policies, links = (None, comparison) if isinstance(comparison, LinkComparison) else (comparison, None)
    verdict: list[str] = []
    if policies:
        verdict += summarize_comparison(policies, profile)
    if links:
        verdict += summarize_links(links)
    if as_json:
        head = {"model": model, "calibrated": profile.measured, "devices_per_worker": profile.devices}
        sentences = {"basis": profile.description, "summary": summary + verdict, "caveats": caveats}
        print_json(head | msgspec.to_builtins(figures) | {"simulation": policies, "link_comparison": links} | sentences)
    else:
        show("\n".join([f"{model}: estimated, and not measured", *profile.description, *caveats, ""]))
        print_estimate(figures)
        show("\n".join(["", *summary]))
        if policies:
            print()
            print_comparison(policies)
        if links:
            print()
            print_links(links)
        if verdict:
            show("\n".join(["", *verdict]))
    if plot:
        from kvrelay.planner.plot import plot_plan

        plot_plan(Path(model).name, profile, figures, comparison, plot)
        say(f"Drew {plot}")
