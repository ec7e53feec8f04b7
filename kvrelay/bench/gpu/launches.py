"""The stage that counts what the host asks of the device in a step. A dry run makes the same calls as a GPU's."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import Job, Sampling

READS = (Tensor.tolist, Tensor.item, Tensor.cpu, Tensor.__int__, Tensor.__float__, Tensor.__bool__)
NO_DEVICE_WORK = ("aten::empty", "aten::new_empty", "aten::lift_fresh", "aten::pin_memory", "aten::is_pinned")


class Counts:
    def __init__(self) -> None:
        self.of: Counter[str] = Counter(graph_replays=0, triton_launches=0, torch_launches=0, copies=0, waits=0)
        self._is_inside = False

    def call(self, kind: str, function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        """Count a call as one of `kind`, and leave out the calls that it makes itself."""
        was_inside, self._is_inside = self._is_inside, True
        self.of[kind] += 0 if was_inside else 1
        try:
            return function(*arguments, **keywords)
        finally:
            self._is_inside = was_inside

    @contextmanager
    def counting(self) -> Iterator[None]:
        from triton.runtime.jit import KernelInterface

        counts, launcher = self, KernelInterface.__getitem__

        class Transfers(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                kwargs = kwargs or {}
                if func in READS or kwargs.get("non_blocking"):
                    return counts.call("waits" if func in READS else "copies", func, *args, **kwargs)
                return func(*args, **kwargs)

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if func.is_view or func.name().startswith(NO_DEVICE_WORK):
                    return func(*args, **kwargs or {})
                return counts.call("torch_launches", func, *args, **kwargs or {})

        def counted_launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
            return partial(self.call, "triton_launches", launcher(kernel, grid))

        self.of.subtract(self.of)
        with patch.object(KernelInterface, "__getitem__", counted_launcher), Transfers(), Operators():  # type: ignore[no-untyped-call]
            yield


@contextmanager
def _failing_on_synchronization(workload: Workload) -> Iterator[None]:
    """On a GPU, torch knows of more ways to wait than `READS`."""
    set_mode = torch.cuda.set_sync_debug_mode if workload.on_gpu else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def count_launches(workload: Workload, report: Report) -> None:
    """A step passes if the host never waits for the device in it, since the next step could then not be queued."""
    kernels, counts = workload.kernels(), Counts()
    if not kernels.new_recorder:
        return
    record = kernels.new_recorder()
    kernels.new_recorder = lambda: lambda action: partial(counts.call, "graph_replays", record(action))
    model = build_decoder(workload.shallow(workload.grouped_query), kernels)
    model.graph_sizes = sizes = workload.graph_sizes
    engine = Engine(model, 4 * workload.prompt_tokens + 256, overlap=True)
    model.capture_graphs(engine.executor.pages)
    engine.scheduler.costs = engine.scheduler.costs._replace(step_s=1.0)  # At this price, no prompt waits for streams.
    sampling, running = Sampling(9, temperature=0.7, top_p=0.9), None
    new_prompts = {"a prompt": 3, "one stream": 0, "a mixed step": 4, "two streams": 0}
    new_prompts["a step too large for a graph"] = max(sizes.mixed) + 1
    for name, length in new_prompts.items():
        if length:
            engine.submit(Job(name, [length % 99] * length, sampling), Purpose.GENERATE, lambda _: None)
        step = engine.scheduler.schedule()
        assert step
        with counts.counting(), _failing_on_synchronization(workload):
            queued = engine.executor.launch(step)
        report(name, ok=not (queued.error or counts.of["waits"]), layers=len(model.states), **counts.of)
        if running:
            running.wait()
            engine.scheduler.update(running.step, running.result())
        running = queued
