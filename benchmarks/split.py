"""`make bench`: measures a split cluster through the whole stack, against the hardware's limits.

Times are taken at a gRPC client. Machines are noisy, so each round measures a limit right before the figure that is
compared with it. Every prompt is new, so none hits the prefix cache.
"""

import random
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median

from safetensors.torch import load_file

from benchmarks.machine_limits import CoreLimits, on_cores, peak_bytes
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, Server, running_server
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.client import Client
from kvrelay.models.config import read_spec
from kvrelay.models.hub import SINGLE_FILE, locate
from kvrelay.results import Report
from kvrelay.tables import print_table
from kvrelay.worker.cores import usable_cores

ROUNDS = 5
DECODE_CONTEXT = 512
DECODE_TOKENS = 64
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
        self._parameters = sum(tensor.numel() for tensor in load_file(folder / SINGLE_FILE).values())
        self._weight_bytes = 2 * self._parameters
        self._cores = usable_cores()  # A worker that runs alone borrows the other's core.
        self._limits = CoreLimits(self._weight_bytes)
        self._prefill_worker, self._decode_worker = client.status().workers

    def decode(self) -> None:
        length = DECODE_CONTEXT - DECODE_TOKENS // 2
        with on_cores(self._cores):
            read_s = self._limits.read_weights_s()
        times, _ = self._token_times(length, DECODE_TOKENS)
        step_s = (times[-1] - times[1]) / (len(times) - 2)
        self.record("TPOT, ms", step_s * 1e3)
        self.record("reading the weights, ms", read_s * 1e3)
        self.record("TPOT / reading the weights", step_s / read_s)

    def prefill(self) -> None:
        with on_cores(self._cores):
            matrix_rate = self._limits.flops_per_s()
        times, report = self._token_times(LONG_PROMPT, 18)
        rate = self._prefill_flops(LONG_PROMPT) / times[0]
        step_s = median(later - earlier for earlier, later in pairwise(times[1:]))
        self.record("TTFT of the long prompt, ms", times[0] * 1e3)
        self.record("prefill, GFLOP/s", rate / 1e9)
        self.record("matrix rate, GFLOP/s", matrix_rate / 1e9)
        self.record("prefill / matrix rate, %", 100 * rate / matrix_rate)
        self.record("unhidden transfer: first ITL less the median, ms", (times[1] - times[0] - step_s) * 1e3)
        self.record("unhidden transfer: the report's restore, ms", report.ms.restore)

    def footprint(self) -> None:
        spec = self._spec
        block_bytes = BLOCK_TOKENS * len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * 2
        for worker in (self._prefill_worker, self._decode_worker):
            beyond = peak_bytes(worker.pid) - self._weight_bytes - worker.blocks_total * block_bytes
            self.record(f"{worker.id}: peak memory beyond weights and pool, MiB", beyond / MIB)
        processes = self._server.processes()
        for process in processes:
            process.cpu_percent()
        time.sleep(IDLE_S)
        self.record("idle, all processes, % of a core", sum(process.cpu_percent() for process in processes))

    def _prefill_flops(self, tokens: int) -> int:
        """Count two for each token and each weight outside the (tied) embedding, plus causal attention."""
        spec = self._spec
        layer_weights = self._parameters - spec.vocab_size * spec.hidden_size
        attention = 2 * tokens**2 * spec.hidden_size * len(spec.layers)
        return 2 * layer_weights * tokens + attention

    def _token_times(self, prompt_tokens: int, tokens: int) -> tuple[list[float], Report]:
        prompt = self._prompt(prompt_tokens)
        times = []
        started = time.perf_counter()
        for chunk in self._client.stream(
            prompt, max_tokens=tokens, temperature=0, ignore_eos=True, route="remote", restore="kv"
        ):
            times += [time.perf_counter() - started] * len(chunk.token_ids)
        assert chunk.report and chunk.report.tokens.kv == prompt_tokens, chunk.report
        return times, chunk.report

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._spec.vocab_size), k=tokens)

    def record(self, name: str, value: float) -> None:
        self.figures[name].append(value)


def main() -> None:
    if sys.platform != "linux" or len(usable_cores()) < 2:
        sys.exit("The benchmark needs Linux and two cores.")
    folder = locate(SMALL_MODEL)
    flags = ["--device=cpu", ONE_TOKEN_A_STEP, "--dtype=bfloat16", *sys.argv[1:]]
    started = time.monotonic()
    # The server inherits two cores, so each worker gets one.
    with on_cores(usable_cores()[:2]), running_server(SMALL_MODEL, flags) as server, Client(server.address) as client:
        startup_s = time.monotonic() - started
        benchmark = Benchmark(server, client, folder)
        benchmark.record("start to ready, s", startup_s)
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
