"""Measures the bytes that each tensor-parallel rank reads as it starts, and its peak memory, against its share.

An unsharded worker in the same cluster is measured too. The cluster starts twice, since only the first start hashes
the checkpoint. The figures leave out those of a process that has only imported a worker's libraries.
"""

import random
import subprocess
import sys
import tempfile
from typing import NamedTuple, get_args

import psutil
import typer

from benchmarks.machine_limits import peak_bytes
from kvrelay.bench.server import running_server
from kvrelay.client import Client
from kvrelay.models.hub import locate, weight_files
from kvrelay.results import Route
from kvrelay.tables import print_table

PROMPT_TOKENS = 512
ANSWER_TOKENS = 16
IMPORTS = "import kvrelay.cluster.actor, kvrelay.worker.process; print(flush=True); input()"


class Usage(NamedTuple):
    read_bytes: int
    peak_bytes: int

    @classmethod
    def of(cls, pid: int) -> "Usage":
        """Reads that the page cache answers count too."""
        return cls(psutil.Process(pid).io_counters().read_chars, peak_bytes(pid))


def usage_of_imports() -> Usage:
    with subprocess.Popen([sys.executable, "-c", IMPORTS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        usage = Usage.of(process.pid)
        process.communicate(b"\n")
    return usage


def usage_of_workers(model: str, flags: list[str]) -> list[Usage]:
    """Return the unsharded worker's usage and then each rank's, after one request on each route."""
    with running_server(model, flags) as server, Client(server.address) as client:
        for seed, route in enumerate(get_args(Route)):
            prompt = random.Random(seed).choices(range(1000), k=PROMPT_TOKENS)
            client.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True, route=route)
        unsharded, sharded = client.status().workers
        return [Usage.of(unsharded.pid), *(Usage.of(rank.pid) for rank in sharded.ranks)]


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    degree: int = 2,
    pool_tokens: int = 4096,
    expert_parallel: bool = False,
) -> None:
    size = sum(file.stat().st_size for file in weight_files(locate(model)))
    imports = usage_of_imports()
    flags = ["--device=cpu", f"--decode-tp={degree}", f"--pool-tokens={pool_tokens}"]
    flags += ["--enable-expert-parallel"] if expert_parallel else []
    with tempfile.TemporaryDirectory() as state:
        first_start, later_start = (usage_of_workers(model, [*flags, f"--state-dir={state}"]) for _ in range(2))
    shares = {"unsharded": size} | {f"rank {rank} of {degree}": size // degree for rank in range(degree)}
    rows = []
    for (name, share), first, later in zip(shares.items(), first_start, later_start, strict=True):
        reads = [usage.read_bytes - imports.read_bytes for usage in (first, later)]
        peak = max(first.peak_bytes, later.peak_bytes) - imports.peak_bytes
        rows.append((name, f"{share >> 20:,}", *(f"{used >> 20:,} ({used / share:.2f}x)" for used in (*reads, peak))))
    print_table((model, "share, MiB", "read at first start", "read at a later start", "peak memory"), rows)
    print(f"The imports, which are left out, read {imports.read_bytes >> 20} MiB and take {imports.peak_bytes >> 20}.")


if __name__ == "__main__":
    typer.run(main)
