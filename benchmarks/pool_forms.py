"""Measures the memory and decode step time of each `--pool-form`: `python -m benchmarks.pool_forms MODEL...`."""

import sys
from functools import partial
from typing import get_args

from kvrelay.cache.keys import blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.threads import use_threads
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.models.options import ModelOptions
from kvrelay.results import PoolForm
from kvrelay.tables import print_table
from kvrelay.timing import best_s
from kvrelay.worker.cores import pin, usable_cores

LENGTHS = (128, 512, 2048)


def measure(name: str, form: PoolForm) -> tuple[str, ...]:
    model = Decoder(locate(name), select_kernels("cpu", "bfloat16", "auto"), ModelOptions(form))
    store = PageStore(model.states, blocks_for(max(LENGTHS)), model.kernels.device)
    times = []
    for length in (min(length, model.spec.max_positions) for length in LENGTHS):
        step = partial(model.forward, [1], [Span(range(blocks_for(length)), length - 1, length)], store.layers, [0])
        ms = f"{best_s(step, 9, 5.0) * 1000:,.0f}"
        times.append(ms if length in LENGTHS else f"{ms} at {length:,}")
    return (name, form, f"{store.bytes_per_token:,}", *times)


if __name__ == "__main__":
    pin(usable_cores()[:1])
    use_threads(1)
    rows = [measure(name, form) for name in sys.argv[1:] for form in get_args(PoolForm)]
    print_table(("model", "pool", "bytes a token", *(f"ms at {length:,}" for length in LENGTHS)), rows)
