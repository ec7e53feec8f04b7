import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kvrelay.bench.server import SMALL_MODEL
from kvrelay.bench.tables import format_link_rate, print_restores, print_transfers
from kvrelay.cli import bench_serve
from kvrelay.cli.flags import AsJson, Server, check_plot, parse_flag, print_json, with_server
from kvrelay.errors import invalid
from kvrelay.progress import say
from kvrelay.results import Codec, Requirement, TransferResult
from kvrelay.units import format_size, parse_size

if TYPE_CHECKING:
    from kvrelay.bench.restore import RateResult

app = typer.Typer(no_args_is_help=True, help="Benchmark servers, links and KV cache restores.")
app.command()(bench_serve.serve)
app.command()(bench_serve.compare)


@app.command()
@with_server
def transfer(
    server: Server,
    sizes: Annotated[str, typer.Option(help="The sizes to send, up to 256MiB.")] = "4KiB,64KiB,1MiB,16MiB,64MiB,256MiB",
    require_transport: Annotated[Requirement | None, typer.Option(help="Fail if any link lacks it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time and verify UCX and TCP transfers between two local processes, or with --address between workers."""
    from kvrelay.api.request import check_test_sizes
    from kvrelay.bench.hosts import two_hosts
    from kvrelay.bench.transfer import check_requirement, measure_transfers

    counts = [parse_flag("--sizes", size, parse_size) for size in sizes.split(",")]
    check_test_sizes(counts)
    if server.address:
        with server.client() as client:
            results = _with_progress(client.test_links(counts))
    else:
        results = _with_progress(measure_transfers(*two_hosts(), counts, require_transport))
    if as_json:
        print_json({"results": results})
    else:
        print_transfers(results)
    check_requirement(results, require_transport)


@app.command()
def restore(
    model: Annotated[str, typer.Argument(help="A model's name on the Hugging Face hub, or its folder.")] = SMALL_MODEL,
    tokens: Annotated[int, typer.Option(help="The prompt's length, within the model's context.")] = 1024,
    rates: Annotated[str, typer.Option(help="The link limits to try.")] = "20Mbit,60Mbit,300Mbit,1Gbit,4Gbit,unlimited",
    codec: Annotated[Codec, typer.Option(help="The wire encoding, for every restore method.")] = "exact",
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], typer.Option()] = "auto",
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: a new restore.png.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time each method of restoring a prompt's KV cache at each link rate, between two workers that it starts."""
    limits = [parse_flag("--rates", rate, _parse_limit) for rate in rates.split(",")]
    check_plot(plot)
    say(f"Starting two workers with {model}")
    import asyncio

    from kvrelay.bench.hosts import two_hosts
    from kvrelay.bench.pair import running_pair
    from kvrelay.bench.restore import sweep

    async def run() -> "tuple[int, list[RateResult]]":
        async with running_pair(model, tokens, two_hosts(), dtype) as pair:
            say(f"Measuring {len(limits) + 1} rates; slow links take minutes")
            points = await sweep(pair, limits, codec, lambda point: say(f"Did {format_link_rate(point)}"))
            return len(pair.prompt), points

    length, points = asyncio.run(run())
    if as_json:
        print_json({"model": model, "tokens": length, "results": points})
    else:
        print_restores(points)
    draw_restores(points, f"Restoring {length:,} tokens of {model.rstrip('/').rpartition('/')[2]}", plot)


def draw_restores(points: "list[RateResult]", title: str, plot: Path | None) -> None:
    from kvrelay.bench.restore import plot_restores

    plot = plot or _new_plot_file()
    plot_restores(points, title, plot)
    say(f"Drew {plot}")


def _new_plot_file() -> Path:
    """Create restore.png, or restore-2.png and so on if that exists, since the user named no file to replace."""
    path = Path("restore.png")
    numbers = itertools.count(2)
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = Path(f"restore-{next(numbers)}.png")
        except OSError as error:
            raise invalid("--plot", f"is needed, because {path} cannot be made here: {error.strerror}") from None


def _parse_limit(text: str) -> float | None:
    from kvrelay.settings import link_rate

    return None if text == "unlimited" else link_rate(text)


def _with_progress(results: Iterable[TransferResult]) -> list[TransferResult]:
    say("Setting up the links")
    collected = []
    for result in results:
        collected.append(result)
        if result.layout == "contiguous":
            say(f"Did {format_size(result.bytes)} over {result.transport}, {result.source} to {result.target}")
    return collected
