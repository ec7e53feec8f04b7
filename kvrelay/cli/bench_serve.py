"""`kvrelay bench serve` and `kvrelay bench compare`."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.flags import AsJson, Plot, Server, check_plot, check_scales, parse_flag, print_json, with_server
from kvrelay.cli.reading import read_lines, read_text
from kvrelay.connecting import DEFAULT_ADDRESS
from kvrelay.errors import KvrelayError, invalid
from kvrelay.progress import say, showing_progress
from kvrelay.results import RouteOption
from kvrelay.units import parse_seconds

if TYPE_CHECKING:
    from kvrelay.bench.load.goodput import Trial
    from kvrelay.bench.load.metrics import BenchmarkResult
    from kvrelay.bench.load.sampling import Sampling
    from kvrelay.bench.load.targets import Target


def _load(help_text: str, **options: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Load", **options)


def _sampling(help_text: str, **options: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Sampling", **options)


def _slo(help_text: str) -> Any:
    return typer.Option(help=help_text, metavar="TIME", rich_help_panel="SLOs")


@with_server
def serve(
    server: Server,
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server to use in place of --address.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to ask for, if --url has several.")] = None,
    name: Annotated[str | None, typer.Option(help="What to call the server in the results.")] = None,
    server_settings: Annotated[
        str, typer.Option(metavar="TEXT", help="How the server was started, to keep with the results.")
    ] = "",
    route: Annotated[RouteOption | None, typer.Option(help="Force kvrelay's route.")] = None,
    scenarios: Annotated[str | None, _load("Any of single, burst, interference, poisson, trace, goodput.")] = None,
    trace: Annotated[Path | None, _load("A trace of requests, such as Mooncake's.", metavar="FILE")] = None,
    length_scale: Annotated[float, _load("Multiplies the trace's lengths.")] = 1.0,
    time_scale: Annotated[float, _load("Multiplies the trace's times, so 2 halves its rate.")] = 1.0,
    requests: Annotated[int | None, _load("How many requests a round has.", min=1)] = None,
    prompt_tokens: Annotated[int | None, _load("Overrides the scenarios' prompt length.", min=1)] = None,
    output_tokens: Annotated[int | None, _load("Overrides the scenarios' output length.", min=1)] = None,
    rate: Annotated[float, _load("Requests/s for poisson, and the first rate that goodput tries.")] = 1.0,
    rounds: Annotated[int | None, _load("How often to repeat each scenario but goodput.", min=1)] = None,
    seed: Annotated[int, _load("The seed of the Poisson arrivals.")] = 0,
    vocabulary: Annotated[int, _load("Prompts are random token ids below this.", min=16, max=2**31)] = 30_000,
    temperature: Annotated[float, _sampling("0 is greedy.", min=0, max=100)] = 0.7,
    top_p: Annotated[float, _sampling("1 keeps every token.", min=0, max=1)] = 0.9,
    top_k: Annotated[int, _sampling("0 keeps every token.", min=0, max=2**31 - 1)] = 0,
    min_p: Annotated[float, _sampling("0 keeps every token.", min=0, max=1)] = 0.0,
    second_token_slo: Annotated[str, _slo("The SLO for the time to the second token.")] = "2.5s",
    tpot_slo: Annotated[str, _slo("The SLO for TPOT, after the second token.")] = "40ms",
    gap_slo: Annotated[str, _slo("The SLO for the longest ITL, after the second token.")] = "250ms",
    timeout: Annotated[str, typer.Option(metavar="TIME", help="The timeout of each request.")] = "10m",
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Measure a running server's latency, throughput and goodput: kvrelay, or any with OpenAI's API."""
    import asyncio

    from kvrelay.bench.load.display import plot_benchmarks, print_benchmarks
    from kvrelay.bench.load.driver import Driver
    from kvrelay.bench.load.latency import Slo
    from kvrelay.bench.load.metrics import BenchmarkResult, ScenarioMetrics
    from kvrelay.bench.load.processor import this_processor
    from kvrelay.bench.load.sampling import Sampling
    from kvrelay.bench.load.scenarios import FIXED_SCENARIOS, LoadOptions, Scenario
    from kvrelay.bench.load.traces import parse_trace
    from kvrelay.bench.load.workload import scaled

    check_scales({"--length-scale": length_scale, "--time-scale": time_scale, "--rate": rate})
    if not trace and (length_scale, time_scale) != (1, 1):
        raise invalid("--trace", "is needed for --length-scale and --time-scale")
    slos = {"--second-token-slo": second_token_slo, "--tpot-slo": tpot_slo, "--gap-slo": gap_slo}
    slo = Slo(*(parse_flag(flag, text, parse_seconds) for flag, text in slos.items()))
    timeout_s = parse_flag("--timeout", timeout, parse_seconds)
    sampling = Sampling(temperature, top_p, top_k, min_p) if temperature else Sampling()
    check_plot(plot)
    names = _scenario_names(scenarios, bool(trace))
    if trace and (prompt_tokens or output_tokens) and not FIXED_SCENARIOS.keys() & names:
        raise invalid("--trace", "gives the lengths, so use --length-scale for --prompt-tokens and --output-tokens")
    traced = parse_trace(read_lines(trace), str(trace), requests) if trace else []
    choices = LoadOptions(
        trace=scaled(traced, length_scale, time_scale),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        requests=requests,
        rounds=rounds,
        per_s=rate,
        seed=seed,
    )
    planned = [Scenario(each, choices) for each in names]
    results: list[ScenarioMetrics] = []

    def show(target: "Target") -> None:
        benchmark = BenchmarkResult(
            name=name or url or server.address or DEFAULT_ADDRESS,
            model=target.model,
            slo=slo,
            sampling=sampling,
            processor=this_processor(),
            reported_settings=target.settings,
            stated_settings=server_settings,
            results=tuple(results),
        )
        if as_json:
            print_json(benchmark)
        else:
            print_benchmarks([benchmark])
        if plot:
            plot_benchmarks([benchmark], plot)

    async def run() -> None:
        async with _connect(server, url, model, route, sampling) as target:
            for scenario in planned:
                scenario.check_fits(target.max_model_len)
            driver = Driver(target, vocabulary, timeout_s)
            try:
                for scenario in planned:
                    await driver.warm_up()
                    with showing_progress(f"requests ({scenario.name})") as progress:
                        results.append(await scenario.measure(replace(driver, on_progress=progress), slo, _say_trial))
            finally:  # Show the finished scenarios even after Ctrl-C or the server's death.
                if results:
                    show(target)

    asyncio.run(run())
    failures = [
        f"{figures.scenario}: {sum(figures.errors.values())} failed, most often with: {next(iter(figures.errors))}"
        for figures in results
        if figures.errors
    ]
    if failures:
        raise KvrelayError("\n".join(failures))


def compare(
    files: Annotated[list[Path], typer.Argument(help="Saved output of `bench serve --json`.")], plot: Plot = None
) -> None:
    """Compare several servers' results side by side."""
    from kvrelay.bench.load.display import differences, plot_benchmarks, print_benchmarks
    from kvrelay.bench.load.metrics import parse_benchmark

    check_plot(plot)
    benchmarks = _with_distinct_names([parse_benchmark(read_text(file), str(file)) for file in files], files)
    print_benchmarks(benchmarks)
    for difference in differences(benchmarks):
        say(f"Warning: {difference}")
    if plot:
        plot_benchmarks(benchmarks, plot)


def _scenario_names(text: str | None, has_trace: bool) -> list[str]:
    from kvrelay.bench.load.scenarios import FIXED_SCENARIOS, SCENARIOS, TRACE_SCENARIOS

    if text is None:
        return ["trace"] if has_trace else list(FIXED_SCENARIOS)
    names = list(dict.fromkeys(part.strip() for part in text.split(",")))
    for name in names:
        if name not in SCENARIOS:
            raise invalid("--scenarios", f"{name!r} is not one of {', '.join(SCENARIOS)}")
    if "trace" in names and not has_trace:
        raise invalid("--trace", "is needed for the trace scenario")
    if has_trace and not TRACE_SCENARIOS.keys() & names:
        raise invalid("--trace", f"is only used by {', '.join(TRACE_SCENARIOS)}, and --scenarios has none of them")
    return names


def _connect(
    server: Server, url: str | None, model: str | None, route: RouteOption | None, sampling: "Sampling"
) -> "AbstractAsyncContextManager[Target]":
    from kvrelay.bench.load.targets import grpc_target, openai_target

    if url is not None:
        typed = server.from_command_line()  # The variables describe the user's own server, and the URL may be anyone's.
        if typed.address:
            raise invalid("--url", "cannot go with --address")
        return openai_target(url, route, model, typed.api_key, typed.tls_ca, sampling)
    if model:
        raise invalid("--model", "goes with --url; a kvrelay server has one model")
    return grpc_target(server.async_client(), route, sampling)


def _say_trial(trial: "Trial") -> None:
    verdict = "passes" if trial.passed else "fails"
    counts = f"{trial.met} met the SLOs and {trial.missed} missed"
    if trial.errors:
        counts += f", of which {sum(trial.errors.values())} failed, most often with: {next(iter(trial.errors))}"
    say(f"{trial.requests_per_s:.3g} requests/s {verdict}: {counts}")


def _with_distinct_names(benchmarks: "Sequence[BenchmarkResult]", files: Sequence[Path]) -> "list[BenchmarkResult]":
    """Name benchmarks after their files where names collide, as they do for servers that used the same port."""
    names = [benchmark.name for benchmark in benchmarks]
    return [
        replace(benchmark, name=file.stem) if names.count(benchmark.name) > 1 else benchmark
        for benchmark, file in zip(benchmarks, files, strict=True)
    ]
