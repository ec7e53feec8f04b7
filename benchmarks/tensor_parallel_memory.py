"""Measures the peak memory of a worker's tensor-parallel ranks, and of an unsharded worker in the same cluster."""

import random
from typing import get_args

import typer

from benchmarks.machine_limits import peak_bytes
from kvrelay.bench.server import running_server
from kvrelay.client import Client
from kvrelay.results import Route
from kvrelay.tables import print_table

PROMPT_TOKENS = 512
ANSWER_TOKENS = 16


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", degree: int = 2, pool_tokens: int = 4096) -> None:
    flags = ["--device=cpu", f"--decode-tp={degree}", f"--pool-tokens={pool_tokens}"]
    with running_server(model, flags) as server, Client(server.address) as client:
        for seed, route in enumerate(get_args(Route)):
            prompt = random.Random(seed).choices(range(1000), k=PROMPT_TOKENS)
            client.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True, route=route)
        unsharded, sharded = client.status().workers
        peaks = {"unsharded": peak_bytes(unsharded.pid)}
        peaks |= {f"rank {index} of {degree}": peak_bytes(rank.pid) for index, rank in enumerate(sharded.ranks)}
    rows = [(name, f"{peak >> 20:,}", f"{peak / peaks['unsharded']:.0%}") for name, peak in peaks.items()]
    print_table((model, "peak, MiB", "share"), rows)


if __name__ == "__main__":
    typer.run(main)
