"""How long a stream waits when its worker is killed or frozen, and that a long prompt is taken for neither."""

import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

import psutil

from kvrelay.bench.server import SMALL_MODEL, running_server
from kvrelay.client import Client
from kvrelay.tables import print_table

ROUNDS, PROMPT_TOKENS, SIGNAL_AFTER, ANSWER_TOKENS = 3, 512, 32, 64
LONG_PROMPT, SPINNERS = 4096, 4


def interrupt(client: Client, prompt: list[int], number: signal.Signals) -> tuple[float, float, float]:
    """Seconds: the longest wait for a token, the restore's part of it, and until the worker was back."""
    [worker] = [psutil.Process(worker.pid) for worker in client.status().workers if worker.role == "decode"]
    arrivals, report = [], None
    for chunk in client.stream(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True, route="remote"):
        arrivals.append(time.monotonic())
        report = chunk.report
        if len(arrivals) == SIGNAL_AFTER:
            worker.send_signal(number)
    assert report and report.recoveries == 1, report
    if number == signal.SIGSTOP:
        worker.resume()
    while not client.status().ready:
        time.sleep(0.1)
    gap_s = max(later - earlier for earlier, later in pairwise(arrivals))
    return (
        gap_s,
        (report.ms.queue + report.ms.prefill) / 1000,
        time.monotonic() - arrivals[SIGNAL_AFTER - 1],
    )


def long_prompt_on_a_busy_machine(client: Client, prompt: list[int]) -> None:
    with ExitStack() as stack:
        for _ in range(SPINNERS):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        report = client.generate(prompt, max_tokens=4, ignore_eos=True, route="remote").report
    print(
        f" Beside {SPINNERS} spinning processes, {len(prompt):,} tokens took {report.ms.prefill / 1000:.0f} s on "
        f"{report.prefill_worker}, against {report.predicted_ms.prefill / 1000:.0f} predicted, with "
        f"{report.recoveries} recoveries"
    )


def main() -> None:
    chance, rows = random.Random(0), []
    with running_server(SMALL_MODEL, ["--device=cpu"]) as server, Client(server.address) as client:
        for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            runs = [interrupt(client, chance.choices(range(9999), k=PROMPT_TOKENS), number) for _ in range(ROUNDS)]
            gaps, *others = zip(*runs, strict=True)
            rows.append((number.name, *(f"{s:.2f}" for s in (median(gaps), max(gaps), *map(median, others)))))
        print_table(("signal", "stream's wait, s", "at worst", "of which restoring", "worker back after"), rows)
        long_prompt_on_a_busy_machine(client, chance.choices(range(9999), k=LONG_PROMPT))


if __name__ == "__main__":
    main()
