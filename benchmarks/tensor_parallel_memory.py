"""What tensor parallelism saves: the peak memory of a worker's ranks, beside a whole worker's in the same cluster."""

import random
from typing import get_args

import typer

from kvrelay.bench.server import peak_bytes, running_server
from kvrelay.client import Client
from kvrelay.results import Route
from kvrelay.tables import print_table

PROMPT_TOKENS, ANSWER_TOKENS = 512, 16


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", degree: int = 2, pool_tokens: int = 4096) -> None:
    flags = ["--device=cpu", f"--decode-tp={degree}", f"--pool-tokens={pool_tokens}"]
    with running_server(model, flags) as server, Client(server.address) as client:
        for seed, route in enumerate(get_args(Route)):
            prompt = random.Random(seed).choices(range(1000), k=PROMPT_TOKENS)
            client.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True, route=route)
        whole, divided = client.status().workers
        peaks = {"a whole worker": peak_bytes(whole.pid)}
        peaks |= {f"rank {index} of {degree}": peak_bytes(rank.pid) for index, rank in enumerate(divided.ranks)}
    rows = [(name, f"{peak >> 20:,}", f"{peak / peaks['a whole worker']:.0%}") for name, peak in peaks.items()]
    print_table((model, "peak, MiB", "share"), rows)


if __name__ == "__main__":
    typer.run(main)
