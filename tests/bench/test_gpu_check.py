"""`python -m kvrelay.bench.gpu`, without a GPU."""

import copy
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace as replace_fields

import kvrelay
from kvrelay.bench.gpu import (
    checks,
    compaction,
    family_kernels,
    family_models,
    family_shapes,
    launches,
    quantized_kernels,
    speeds,
    supervisor,
    tokens,
)
from kvrelay.bench.gpu.supervisor import STAGES, Stage, run_stages
from kvrelay.bench.gpu.workload import Workload
from kvrelay.kernels.batch import BatchTables
from kvrelay.kernels.fixed_batch import FixedBatch
from kvrelay.kernels.reference import ReferenceKernels
from tests.support.triton_sources import triton_functions

needs_triton = pytest.mark.skipif(not find_spec("triton") or torch.cuda.is_available(), reason="needs the interpreter")

WITHOUT_RAY = """
import sys
sys.modules["ray"] = sys.modules["ucxx"] = None
"""
NOTES_INTERPRETED_FUNCTIONS = """
import os

def exit_with_note(status, exit=os._exit):
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        with open(os.path.join(os.path.dirname(__file__), "interpreted.txt"), "a") as note:
            note.writelines(f"{fn.__module__}.{fn.__name__} " for fn in interpreter.InterpretedFunction.rewritten_fn)
    exit(status)

os._exit = exit_with_note
"""
FAULTY_STAGES = """
import os, signal, subprocess, sys, time

def raises(workload, report):
    report("before", value=float("nan"))
    raise RuntimeError("CUDA error: an illegal memory access")

def crashes(workload, report):
    os.kill(os.getpid(), signal.SIGKILL)

def is_wrong(workload, report):
    report("logits", ok=False)

def passes(workload, report):
    report("so far", stages=open(os.environ["RESULTS"]).read().count('"seconds"'))
"""


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_dry_run_passes_in_a_bare_checkout_without_ray_or_ucxx(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(kvrelay.__file__).parent, tmp_path / "checkout" / "kvrelay", ignore=unbuilt)
    # Every process that the check starts inherits the path, and so runs this file first.
    without_build = 'sys.modules["kvrelay.kernels._vector"] = None\n'
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_RAY + without_build + NOTES_INTERPRETED_FUNCTIONS)
    done = subprocess.run(
        [sys.executable, "-m", "kvrelay.bench.gpu", "--dry-run", "--out", tmp_path / "out"],
        cwd=tmp_path / "checkout",
        env=os.environ | {"PYTHONPATH": str(tmp_path), "KVRELAY_API_KEY": "not-meant-for-this"},
        capture_output=True,
        text=True,
    )
    results = json.loads((tmp_path / "out" / "gpu.json").read_text())
    assert done.returncode == 0, done.stdout + "".join(stage["log"] for stage in results["stages"] if not stage["ok"])
    assert results["ok"] and results["dry_run"] and "None of these figures is a GPU's" in done.stdout
    assert [(stage["name"], stage["ok"]) for stage in results["stages"]] == [(stage.name, True) for stage in STAGES]
    figures = {stage["name"]: {row["name"]: row for row in stage["figures"]} for stage in results["stages"]}
    assert all("no GPU" in rows["device"]["model"] for rows in figures.values())
    moved = figures["hand-off"]["restore by kv"]
    assert moved["transport"] == "shm" and moved["wire_bytes"] and moved["same_tokens"] == moved["tokens"]
    assert [row.get("graph_replays") for row in figures["launches"].values()] == [None, 1, 1, 1, 1, 0]
    for count in (1, 64, 256):
        speed = figures["server-speed"][f"{count} streams"]
        assert speed["tpot_ms"] > 0 and speed["memory_floor_ms"] > 0
    assert not triton_functions() - set((tmp_path / "interpreted.txt").read_text().split()), "no stage runs these"


@pytest.mark.parametrize(
    ("stages", "minutes"), [(STAGES[:7], 10), (STAGES[7:9], 10), (STAGES[9:10], 3), (STAGES[10:], 10)]
)
def test_the_budgets_add_up_to_less_than_the_docs_say(stages, minutes):
    assert sum(stage.budget_s for stage in stages) + supervisor.KILL_WAIT_S < 60 * minutes - 5


@pytest.mark.slow
def test_a_stage_that_fails_in_any_way_does_not_stop_the_rest(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RESULTS", str(file := tmp_path / "gpu.json"))
    stages = [Stage(name, f"faulty:{name}", 60) for name in ("raises", "crashes", "is_wrong", "passes")]
    before = psutil.Process().children()
    assert not run_stages([Stage("overruns", "faulty:passes", 0.001), *stages], file, dry_run=True)
    overran, raised, crashed, wrong, passed = json.loads(file.read_text(), parse_constant=pytest.fail)["stages"]
    assert not any(stage["ok"] for stage in (overran, raised, crashed, wrong))
    assert "it was stopped" in overran["error"] and "signal 9" in crashed["error"] and "logits" in wrong["error"]
    assert "illegal memory access" in raised["error"] and "Traceback" in raised["log"]
    assert raised["figures"][-1] == {"name": "before", "value": "NaN"}
    assert passed["ok"] and passed["figures"][-1]["stages"] == 4
    assert set(psutil.Process().children()) <= set(before)


@pytest.fixture
def untimed(monkeypatch):
    """Skip a stage's timing runs, which the dry run covers. In Triton's interpreter they are half of its work."""
    for module in (checks, compaction, speeds):
        monkeypatch.setattr(module, "median_s", lambda *_: 1.0)


def wrong_rows(stage, scratch, workload=Workload):
    rows = {}
    stage(workload.of(True, scratch), lambda name, ok=True, **_: rows.update({name: ok}))
    return [name for name, ok in rows.items() if not ok]


@needs_triton
@pytest.mark.slow
def test_the_kernels_stage_notices_lost_pages(tmp_path, untimed):
    from kvrelay.kernels.gpu.layers import TritonKernels

    class CopiesNothing(TritonKernels):
        def copier(self, layers):
            return SimpleNamespace(copy=lambda *_: None, copy_from_pool=lambda *_: None)

    class Faulty(Workload):
        @property
        def configs(self):
            return {"tiny": self.grouped_query}

        def kernels(self):
            return CopiesNothing(torch.device("cpu"), torch.float16)

    paths = ["restore by kv", "restore by hidden", "copy during prefill"]
    assert wrong_rows(checks.check_kernels, tmp_path, Faulty) == [
        *(f"tiny {path}" for path in paths),
        "copy between pools",
    ]


@needs_triton
@pytest.mark.slow
def test_the_graphs_stage_notices_stale_block_tables(tmp_path, monkeypatch, untimed):
    monkeypatch.setattr(
        FixedBatch, "refill", lambda batch, *_, refill=FixedBatch.refill: refill(batch, BatchTables([]))
    )
    assert wrong_rows(checks.check_graphs, tmp_path) == ["1 streams", "3 streams", "a mixed step", "a draft"]


def test_the_quantized_stage_notices_lost_zeros_and_a_cache_that_is_not_written(tmp_path, untimed):
    class Careless(ReferenceKernels):
        def linear(self, spec):
            return super().linear(
                replace(spec, weight=replace(spec.weight, zeros=None)) if hasattr(spec.weight, "zeros") else spec
            )

        def attention(self, spec):
            return SimpleNamespace(store=lambda *_: None, attend=super().attention(spec).attend)

    class Faulty(Workload):
        def kernels(self):
            return Careless(torch.device("cpu"), torch.float16)

    cache = [f"fp8 cache, {step}" for step in ("1 streams", "2 streams", "a prefill")]
    assert wrong_rows(quantized_kernels.check_quantized_kernels, tmp_path, Faulty) == [
        *cache,
        "int4 up",
        "int8 with zeros up",
    ]


def test_the_compaction_stage_notices_lost_biases(tmp_path, untimed):
    class LosesBiases(ReferenceKernels):
        def attention(self, spec):
            attention = super().attention(spec)

            def attend(qkv, batch, pages):
                lost = {prefix: replace(prefix, biases=torch.zeros_like(prefix.biases)) for prefix in batch.prefix_rows}
                batch = copy.copy(batch)
                batch.spans = [replace_fields(span, prefix=lost.get(span.prefix)) for span in batch.spans]
                return attention.attend(qkv, batch, pages)

            return SimpleNamespace(store=attention.store, attend=attend)

    class Faulty(Workload):
        def kernels(self):
            return LosesBiases(torch.device("cpu"), torch.float16)

    steps = ("1 streams", "2 streams", "a mixed step")
    layers = [f"{cache} attention, {step}" for cache in ("16-bit", "fp8") for step in steps]
    assert wrong_rows(compaction.check_compaction, tmp_path, Faulty)[:7] == [
        *layers,
        "logits after a compacted context",
    ]


def test_the_family_stage_notices_lost_sinks_and_a_state_that_is_not_stored(tmp_path, untimed):
    class Careless(ReferenceKernels):
        def attention(self, spec):
            return super().attention(replace(spec, sinks=None))

        def gated_delta(self, spec):
            layer = super().gated_delta(spec)
            return lambda projected, batch, slots: layer(projected, batch, slots.clone())

    class Faulty(Workload):
        def kernels(self):
            return Careless(torch.device("cpu"), torch.float16)

    steps = ("1 streams", "2 streams", "a prefill")
    assert wrong_rows(family_kernels.check_family_kernels, tmp_path, Faulty) == [
        *(f"tiny attention, {step}" for step in steps),
        *(f"gated delta, {step} twice" for step in (*steps, "a draft")),
    ]


def test_every_model_of_the_family_stage_runs_and_shows_a_lost_adapter(tmp_path):
    """A dry run has only one of them."""

    class LosesAdapters(ReferenceKernels):
        def adapter(self, updates):
            return super().adapter({})

    class Faulty(Workload):
        @classmethod
        def of(cls, dry_run, scratch):
            return replace(super().of(dry_run, scratch), family_shapes=family_shapes.REAL)

        def kernels(self):
            return LosesAdapters(torch.device("cpu"), torch.float16)

    paths = [f"{name} {path}" for name in family_shapes.MODELS for path in ("eagerly", "through graphs")]
    assert wrong_rows(family_models.check_family_models, tmp_path, Faulty) == paths


@needs_triton
@pytest.mark.parametrize(
    ("name", "wait"),
    [
        *((name, None) for name in family_shapes.MODELS),
        ("gpt-oss", torch.nonzero),
        ("gpt-oss", lambda x: x[x > 0]),
        ("gpt-oss", lambda x: torch.tensor([1], device=x.device)),
    ],
)
def test_a_familys_steps_pass_unless_a_layer_waits_for_the_device(name, wait, tmp_path, monkeypatch):
    """Only the sampler's kernel is interpreted, since no other's result reaches the host."""
    from triton.runtime.jit import KernelInterface

    from kvrelay.kernels.gpu.moe import TritonMoE

    def launcher(kernel, grid, launch=KernelInterface.__getitem__):
        if kernel.fn.__name__ != "_sample":
            return lambda *_, **__: None
        return lambda logits, *rest, **keywords: launch(kernel, grid)(torch.zeros_like(logits), *rest, **keywords)

    def stage(workload, report):
        kernels, counts = workload.kernels(), launches.Counts()
        counts.count_replays(kernels)
        model = family_models.build_with_adapter(family_shapes.MODELS[name], kernels)
        family_models.count_engine_steps(workload, name, model, counts, report)

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    if wait:
        monkeypatch.setattr(TritonMoE, "__call__", lambda _, x, residual: (wait(x), x)[1])
    assert len(wrong_rows(stage, tmp_path)) == (3 if wait else 0)


def test_the_tokens_stage_notices_attention_that_sees_no_context(tmp_path):
    class StoresNothing(ReferenceKernels):
        def attention(self, spec):
            return SimpleNamespace(store=lambda *_: None, attend=super().attention(spec).attend)

    class Faulty(Workload):
        def kernels(self):
            return StoresNothing(torch.device("cpu"), torch.float16)

    prompts = [f"prompt of {length} tokens" for length in (3, 12, 21)]
    assert wrong_rows(tokens.check_tokens, tmp_path, Faulty) == [*prompts, "speculation", "prompt logprobs"]


@pytest.mark.slow
def test_the_stages_without_a_server_need_no_llguidance():
    modules = ", ".join({stage.function.partition(":")[0] for stage in STAGES} - {"kvrelay.bench.gpu.serving"})
    command = [sys.executable, "-c", f"import sys; sys.modules['llguidance'] = None; import {modules}"]
    assert subprocess.run(command).returncode == 0


@needs_triton
@pytest.mark.slow
def test_the_launches_stage_notices_a_wait_for_the_device(tmp_path):
    class Faulty(Workload):
        def kernels(self):
            kernels = super().kernels()
            sample = kernels.sample
            kernels.sample = lambda logits, *rest: sample(logits.cpu(), *rest)
            return kernels

    assert len(wrong_rows(launches.count_launches, tmp_path, Faulty)) == 5
