"""Measures how long a stream stalls when its decode worker is killed, frozen or terminated."""

import random
import signal
import time
from itertools import pairwise
from statistics import median

import psutil

from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.client import Client
from kvrelay.tables import print_table

ROUNDS = 3
PROMPT_TOKENS = 512
ANSWER_TOKENS = 64
SIGNAL_AFTER = 32  # The signal is sent once the stream has had this many messages.


def interrupt(client: Client, prompt: list[int], number: signal.Signals) -> tuple[float, float, float]:
    """Return, in seconds, the stream's longest ITL, the restore's part of it, and the time until the worker is back."""
    [worker] = [psutil.Process(worker.pid) for worker in client.status().workers if worker.role == "decode"]
    arrivals = []
    report = None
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
    longest_itl_s = max(later - earlier for earlier, later in pairwise(arrivals))
    return (
        longest_itl_s,
        (report.ms.queue + report.ms.prefill) / 1000,
        time.monotonic() - arrivals[SIGNAL_AFTER - 1],
    )


def main() -> None:
    rng = random.Random(0)
    rows = []
    with running_server(SMALL_MODEL, ["--device=cpu", ONE_TOKEN_A_STEP]) as server, Client(server.address) as client:
        for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            runs = [interrupt(client, rng.choices(range(9999), k=PROMPT_TOKENS), number) for _ in range(ROUNDS)]
            itls, *others = zip(*runs, strict=True)
            rows.append((number.name, *(f"{s:.2f}" for s in (median(itls), max(itls), *map(median, others)))))
        print_table(("signal", "longest ITL, s", "at worst", "of which restoring", "worker back after"), rows)


if __name__ == "__main__":
    main()
