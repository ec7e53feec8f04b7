"""`make bench`: a split cluster through the whole stack, against the machine's limits in the same run.

Times are taken at a gRPC client. Each round measures a limit right beside the figure that is held against it,
because machines are noisy, and every prompt is new, so that nothing comes from a cache.
"""

import random
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.machine_limits import CoreLimits, Transformers, on_cores
from kvrelay.bench.server import SMALL_MODEL, Server, peak_bytes, running_server
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.client import Client
from kvrelay.models.config import read_spec
from kvrelay.models.hub import locate
from kvrelay.results import Report
from kvrelay.tables import print_table
from kvrelay.worker.cores import usable_cores

ROUNDS = 5
DECODE_CONTEXT, DECODE_TOKENS = 512, 64
LONG_PROMPT = 2048
IDLE_S = 20
MIB = 1 << 20


class Benchmark:
    def __init__(self, server: Server, client: Client, folder: Path) -> None:
        self.figures: defaultdict[str, list[float]] = defaultdict(list)
        self._server = server
        self._client = client
        self._spec = read_spec(folder)
        self._random = random.Random(0)
        self._peer = Transformers(folder)
        self._limits = CoreLimits(self._peer.weight_bytes)
        self._prefill_worker, self._decode_worker = client.status().workers

    def decode(self) -> None:
        length = DECODE_CONTEXT - DECODE_TOKENS // 2
        with on_cores(self._decode_worker.cores):
            stream_s = self._limits.stream_s()
        times, _ = self._token_times(length, DECODE_TOKENS)
        step_s = (times[-1] - times[1]) / (len(times) - 2)
        with on_cores(self._prefill_worker.cores + self._decode_worker.cores):
            peer_s = self._peer.step_s(self._prompt(length), DECODE_TOKENS)
        self._note("decode step, ms", step_s * 1e3)
        self._note("streaming the weights, ms", stream_s * 1e3)
        self._note("decode step / streaming the weights", step_s / stream_s)
        self._note("transformers' step on both cores, ms", peer_s * 1e3)
        self._note("transformers' step / decode step", peer_s / step_s)

    def prefill(self) -> None:
        with on_cores(self._prefill_worker.cores):
            matrix_rate = self._limits.flops_per_s()
        times, report = self._token_times(LONG_PROMPT, 18)
        rate = self._peer.prefill_flops(LONG_PROMPT) / times[0]
        step_s = median(later - earlier for earlier, later in pairwise(times[1:]))
        self._note("first token of the long prompt, ms", times[0] * 1e3)
        self._note("prefill, GFLOP/s", rate / 1e9)
        self._note("bf16 matrix rate, GFLOP/s", matrix_rate / 1e9)
        self._note("prefill / matrix rate, %", 100 * rate / matrix_rate)
        self._note("hand-off: second token's gap less a step, ms", (times[1] - times[0] - step_s) * 1e3)
        self._note("hand-off: the report's restore, ms", report.ms.restore)

    def footprint(self) -> None:
        spec = self._spec
        block_bytes = BLOCK_TOKENS * len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * 2
        for worker in (self._prefill_worker, self._decode_worker):
            beyond = peak_bytes(worker.pid) - self._peer.weight_bytes - worker.blocks_total * block_bytes
            self._note(f"{worker.id}: peak memory beyond weights and pool, MiB", beyond / MIB)
        self._note("start to ready, s", self._server.startup_s)
        processes = self._server.processes()
        for process in processes:
            process.cpu_percent()
        time.sleep(IDLE_S)
        self._note("idle, all processes, % of a core", sum(process.cpu_percent() for process in processes))

    def _token_times(self, prompt_tokens: int, tokens: int) -> tuple[list[float], Report]:
        prompt, times, started = self._prompt(prompt_tokens), [], time.perf_counter()
        for chunk in self._client.stream(
            prompt, max_tokens=tokens, temperature=0, ignore_eos=True, route="remote", restore="kv"
        ):
            times += [time.perf_counter() - started] * len(chunk.token_ids)
        assert chunk.report and chunk.report.tokens.kv == prompt_tokens, chunk.report
        return times, chunk.report

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._spec.vocab_size), k=tokens)

    def _note(self, name: str, value: float) -> None:
        self.figures[name].append(value)


def main() -> None:
    if sys.platform != "linux" or len(usable_cores()) < 2:
        sys.exit("The benchmark needs Linux and two cores.")
    folder = locate(SMALL_MODEL)
    flags = ["--device=cpu", "--dtype=bfloat16", *sys.argv[1:]]
    # The server inherits two cores, which makes one a worker.
    with on_cores(usable_cores()[:2]), running_server(SMALL_MODEL, flags) as server, Client(server.address) as client:
        benchmark = Benchmark(server, client, folder)
        for number in range(1, ROUNDS + 1):
            print(f"Round {number} of {ROUNDS}", file=sys.stderr)
            benchmark.decode()
            benchmark.prefill()
        print(f"Idling for {IDLE_S} s", file=sys.stderr)
        benchmark.footprint()
        status = client.status()
    setting = f"{SMALL_MODEL}, {status.workers[0].kernels} kernels, {status.links[0].transport}"
    rows = [(name, *(f"{pick(v):.2f}" for pick in (median, min, max))) for name, v in benchmark.figures.items()]
    print_table((setting, "median", "lowest", "highest"), rows)


if __name__ == "__main__":
    main()
