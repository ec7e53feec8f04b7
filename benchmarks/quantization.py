"""Compares each `--quantization` with bfloat16: TTFT and TPOT over HTTP, and the loss on a text.

The servers are colocated, do not speculate, and take turns at `kvrelay bench serve`'s single request. Other servers
can join the turns by URL. The loss is scored as llama.cpp's `llama-perplexity -c 512` scores it, so the two compare.
"""

import argparse
import asyncio
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median

from benchmarks.decoding import PASSAGE_TOKENS, forward_times, read_tokens
from benchmarks.turns import ratio_with_range, take_turns
from kvrelay.bench.load.workload import Request
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.client import Client
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.threads import use_threads
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.models.options import ModelOptions
from kvrelay.results import Quantization
from kvrelay.tables import print_table
from kvrelay.worker.cores import usable_cores

BASELINE = "bfloat16"
KINDS = ("int8", "int4", "fp8")
SINGLE = Request(512, 128)
FORWARD_ROUNDS = 60


def nats_per_token(address: str, passages: list[list[int]]) -> float:
    """Score the second half of each passage, whose tokens all have some context."""
    with Client(address) as client:
        answers = [client.generate(passage, max_tokens=1, prompt_logprobs=0) for passage in passages]
    return -fmean(each.logprob for a in answers for each in a.choices[0].prompt_logprobs[PASSAGE_TOKENS // 2 :])


def time_forward(folder: Path, kinds: list[Quantization]) -> None:
    """Time a decode step's forward pass alone, in the middle of the single request."""
    use_threads(len(usable_cores()))
    options = {kind or BASELINE: ModelOptions(quantization=kind) for kind in (None, *kinds)}
    models = {name: Decoder(folder, select_kernels("cpu", "bfloat16"), own) for name, own in options.items()}
    times = forward_times(models, SINGLE.prompt_tokens + SINGLE.output_tokens // 2, FORWARD_ROUNDS)
    rows = [(name, *figures(own, times[BASELINE])) for name, own in times.items()]
    print_table(("weights", "ms", "of bfloat16's"), rows)


def figures(times_s: list[float], baseline_s: list[float]) -> tuple[str, str]:
    return f"{1000 * median(times_s):.2f}", ratio_with_range(times_s, baseline_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path, help="a long UTF-8 text")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL", help="another server to time")
    parser.add_argument("--forward", action="store_true", help="time only the forward pass, with no server")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--passages", type=int, default=16, help="how many to score, from the start of the text")
    arguments = parser.parse_args()
    if arguments.forward:
        time_forward(locate(arguments.model), arguments.kinds)
        return
    tokens = read_tokens(arguments.book, locate(arguments.model), arguments.passages)
    passages = [tokens[number * PASSAGE_TOKENS :][:PASSAGE_TOKENS] for number in range(arguments.passages)]
    common = ["--device=cpu", "--dtype=bfloat16", "--prefill=0", "--pool-tokens=2048", ONE_TOKEN_A_STEP]
    flags = {BASELINE: common} | {kind: [*common, f"--quantization={kind}"] for kind in arguments.kinds}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running_server(arguments.model, own)) for name, own in flags.items()}
        urls = {name: server.url for name, server in servers.items()} | dict(p.split("=", 1) for p in arguments.peer)
        runs = asyncio.run(take_turns(urls, [SINGLE], arguments.rounds))
        nats = {name: nats_per_token(server.address, passages) for name, server in servers.items() if passages}
    results = {name: [run.results[0] for run in own] for name, own in runs.items()}
    ttft = {name: [result.ttft_s for result in own] for name, own in results.items()}
    tpot = {name: [result.tpot_s or 0.0 for result in own] for name, own in results.items()}
    rows = []
    for name in results:
        loss = (f"{nats[name]:.4f}", f"{nats[name] - nats[BASELINE]:.4f}") if name in nats else ("", "")
        rows.append((name, *figures(ttft[name], ttft[BASELINE]), *figures(tpot[name], tpot[BASELINE]), *loss))
    print_table(("weights", "TTFT, ms", "of bfloat16's", "TPOT, ms", "of bfloat16's", "nats a token", "loss"), rows)


if __name__ == "__main__":
    main()
