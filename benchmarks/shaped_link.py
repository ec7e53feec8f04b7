"""Measures transfers, restores and a pipelined prefill over a real link that tc shapes, between two network namespaces.

Run it as root under `unshare --net --mount`, as `make bench-shaped` does, to leave the machine's network alone.
Its arguments are the folders of a model to restore and of one to pipeline, because the hub is out of reach there.
"""

import asyncio
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from kvrelay.bench import transfer
from kvrelay.bench.hosts import Host, two_hosts
from kvrelay.bench.pair import running_pair, two_workers
from kvrelay.bench.restore import sweep
from kvrelay.bench.tables import format_link_rate, print_restores, print_transfers
from kvrelay.models.config import read_spec
from kvrelay.protocol.job import Job, Sampled, Sampling
from kvrelay.results import Report, Route
from kvrelay.tables import print_table

GIGABIT = 125e6
PIPELINED_TOKENS, ANSWER_TOKENS, PIPELINE_ROUNDS = 4096, 16, 3
SOURCE, RECEIVER = "192.0.2.1", "192.0.2.2"


def run(*command: str) -> None:
    subprocess.run(" ".join(command).split(), check=True)


@contextmanager
def linked_hosts() -> Iterator[tuple[Host, Host]]:
    """Put the receiver in this namespace, and the source in a new one that a `cat` process keeps alive."""
    with subprocess.Popen(
        ["unshare", "--net", "--mount", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdin and holder.stdout
        os.write(holder.stdin.fileno(), b"\n")
        holder.stdout.readline()  # Once it echoes, it is in its namespace.
        in_source = ("nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd=.")
        run(f"ip link add link0 type veth peer name link0 netns {holder.pid}")
        for wrapper, address in ((in_source, SOURCE), ((), RECEIVER)):
            for step in (f"address add {address}/30 dev link0", "link set link0 up", "link set lo up"):
                run(*wrapper, "ip", step)
            # UCX finds devices in /sys, which shows those of the namespace that mounted it.
            run(*wrapper, "mount -t sysfs sysfs /sys")
        source, receiver = two_hosts()
        yield replace(source, address=SOURCE, wrapper=in_source), replace(receiver, address=RECEIVER)


def shape(source: Host, bytes_per_s: float) -> None:
    burst = max(int(bytes_per_s * 0.002), 16 << 10)
    run(
        *source.wrapper, f"tc qdisc replace dev link0 root tbf rate {bytes_per_s * 8:.0f}bit burst {burst} latency 50ms"
    )


async def restores(model: str, source: Host, receiver: Host) -> None:
    async def limit(bytes_per_s: float | None) -> None:
        shape(source, bytes_per_s or GIGABIT)

    async with running_pair(model, 1024, (source, receiver), "bfloat16") as pair:
        rates = [GIGABIT, GIGABIT / 20]
        print_restores(
            await sweep(pair, rates, "exact", lambda p: print("Did", format_link_rate(p), file=sys.stderr), limit)
        )


async def pipelined_prefill(model: str, source: Host, receiver: Host) -> None:
    """Take turns between new prompts on the decode worker alone and on the router's choice, and compare one answer."""
    vocab_size, rng = read_spec(Path(model)).vocab_size, random.Random(0)
    async with two_workers((source, receiver), {"model": model, "dtype": "float32", "pool_tokens": 8192}) as gateway:

        async def ask(name: str, prompt: list[int], route: Route | None) -> tuple[float, list[int], Report]:
            job, tokens = Job(name, prompt, Sampling(ANSWER_TOKENS), tenant=name), list[int]()

            def deliver(samples: list[Sampled]) -> bool:
                tokens.extend(sampled.token for sampled in samples)
                return True

            started = time.monotonic()
            with closing(gateway.router.place(job, gateway.router.keys(job), route)) as attempt:
                await attempt.run(deliver)
            return attempt.stats.first_token_at - started, tokens, attempt.stats.report()

        rows = []
        for number in range(PIPELINE_ROUNDS):
            prompt = rng.choices(range(vocab_size), k=PIPELINED_TOKENS)
            alone_s, expected, _ = await ask(f"alone-{number}", prompt, "local")
            seconds, tokens, report = await ask(f"routed-{number}", prompt, None)
            times = (alone_s, seconds, report.predicted_ms.prefill / 1000, alone_s / seconds)
            rows.append(
                (*(f"{each:.2f}" for each in times), ", ".join(report.prefill_workers), str(tokens == expected))
            )
        print_table(("alone, s", "routed, s", "predicted, s", "speed-up", "prefill workers", "same tokens"), rows)


def _has_own_mounts() -> bool:
    return Path("/proc/self/ns/mnt").readlink() != Path(f"/proc/{os.getppid()}/ns/mnt").readlink()


def main() -> None:
    if any(interface.isup for interface in psutil.net_if_stats().values()) or not _has_own_mounts():
        sys.exit("These are not fresh network and mount namespaces. Use `make bench-shaped`.")
    # By default UCX would find shared memory and bypass the link.
    os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "link0"}
    with linked_hosts() as (source, receiver):
        shape(source, GIGABIT)
        results = transfer.measure_transfers(source, receiver, [64 << 20])
        print_transfers([replace(result, link_bytes_per_s=GIGABIT) for result in results])  # A veth reports 10 Gbit/s.
        asyncio.run(pipelined_prefill(sys.argv[2], source, receiver))
        asyncio.run(restores(sys.argv[1], source, receiver))


if __name__ == "__main__":
    main()
