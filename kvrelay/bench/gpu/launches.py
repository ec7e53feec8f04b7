"""The stage that counts what the host asks of the device in a step. A dry run makes the same calls as a GPU's."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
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
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import Kernels
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.job import Job, Sampling

READS = (Tensor.tolist, Tensor.item, Tensor.cpu, Tensor.__int__, Tensor.__float__, Tensor.__bool__)
NO_DEVICE_WORK = ("aten::empty", "aten::new_empty", "aten::lift_fresh", "aten::pin_memory", "aten::is_pinned")
SNAPSHOT_SLOTS = 16


class NewPrompt(NamedTuple):
    tokens: int
    adapter: str = ""


def _is_host_wait(function: object, keywords: Mapping[str, object]) -> bool:
    """A tensor that is made from Python's values is copied to its device from pageable memory, which also waits."""
    return function in READS or (function in (torch.tensor, torch.as_tensor) and "device" in keywords)


def _needs_values(operator: Any, arguments: Sequence[Any]) -> bool:
    """Return whether the host must read a tensor to run this operator, as it must to size the result of `nonzero`."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))


class Counts:
    def __init__(self) -> None:
        self.of: Counter[str] = Counter(graph_replays=0, triton_launches=0, torch_launches=0, copies=0, waits=0)
        self._running: str | None = None

    def call(self, kind: str, function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        """Count a call as one of `kind`, and leave out the calls that it makes itself.

        A dry run's replay runs the captured code again. Its waits are counted, since a GPU could not capture them.
        """
        caller, self._running = self._running, kind
        if caller is None or (caller == "graph_replays" and kind == "waits"):
            self.of[kind] += 1
        try:
            return function(*arguments, **keywords)
        finally:
            self._running = caller

    def count_replays(self, kernels: Kernels) -> None:
        assert kernels.new_recorder
        record = kernels.new_recorder()
        kernels.new_recorder = lambda: lambda action: partial(self.call, "graph_replays", record(action))

    @contextmanager
    def counting(self) -> Iterator[None]:
        from triton.runtime.jit import KernelInterface

        counts, launcher = self, KernelInterface.__getitem__

        class Transfers(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                kwargs = kwargs or {}
                if _is_host_wait(func, kwargs):
                    return counts.call("waits", func, *args, **kwargs)
                if kwargs.get("non_blocking"):
                    return counts.call("copies", func, *args, **kwargs)
                return func(*args, **kwargs)

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if func.is_view or func.name().startswith(NO_DEVICE_WORK):
                    return func(*args, **kwargs or {})
                kind = "waits" if _needs_values(func, args) else "torch_launches"
                return counts.call(kind, func, *args, **kwargs or {})

        def counted_launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
            return partial(self.call, "triton_launches", launcher(kernel, grid))

        self.of.subtract(self.of)
        with patch.object(KernelInterface, "__getitem__", counted_launcher), Transfers(), Operators():  # type: ignore[no-untyped-call]
            yield


@contextmanager
def _failing_on_synchronization(workload: Workload) -> Iterator[None]:
    """On a GPU, torch knows of more ways to wait than `Counts` does."""
    set_mode = torch.cuda.set_sync_debug_mode if workload.on_gpu else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def count_launches(workload: Workload, report: Report) -> None:
    kernels, counts = workload.kernels(), Counts()
    if not kernels.new_recorder:
        return
    counts.count_replays(kernels)
    model = build_decoder(workload.shallow(workload.grouped_query), kernels)
    model.graph_sizes = sizes = workload.graph_sizes
    steps = {"a prompt": NewPrompt(3), "one stream": None, "a mixed step": NewPrompt(4), "two streams": None}
    steps["a step too large for a graph"] = NewPrompt(max(sizes.mixed) + 1)
    count_steps(workload, model, counts, steps, report)


def count_steps(
    workload: Workload, model: Decoder, counts: Counts, steps: Mapping[str, NewPrompt | None], report: Report
) -> None:
    """Run an engine's steps in turn, each with its new prompt if it has one, beside the streams of earlier prompts.

    A step passes if the host never waits for the device in it, since the next step could then not be queued.
    """
    engine = Engine(model, 4 * workload.prompt_tokens + 256, snapshot_slots=SNAPSHOT_SLOTS, overlap=True)
    model.capture_graphs(engine.executor.pages)
    # A GPU's capture leaves RoPE's frequencies on the device, but a dry run's capture runs nothing.
    model.batch([Span([0], 0, 1)]).windowed.compute_rope()
    engine.scheduler.costs = engine.scheduler.costs._replace(step_s=1.0)  # At this price, no prompt waits for streams.
    sampling, running = Sampling(9, temperature=0.7, top_p=0.9), None
    for name, prompt in steps.items():
        if prompt:
            job = Job(name, [prompt.tokens % 99] * prompt.tokens, sampling, adapter=prompt.adapter)
            engine.submit(job, Purpose.GENERATE, lambda _: None)
        step = engine.scheduler.schedule()
        assert step
        with counts.counting(), _failing_on_synchronization(workload):
            queued = engine.executor.launch(step)
        report(name, ok=not (queued.error or counts.of["waits"]), layers=len(model.spec.layers), **counts.of)
        if running:
            running.wait()
            engine.scheduler.update(running.step, running.result())
        running = queued
