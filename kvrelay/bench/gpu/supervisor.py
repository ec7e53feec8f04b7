"""Runs each stage in a process of its own, because a CUDA error or a hung kernel leaves a process unusable.

This module imports only the standard library, so a missing package fails only the stages that need it.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import kvrelay
from kvrelay.version import VERSION


class Stage(NamedTuple):
    name: str
    function: str
    """The `module:name` of a function that takes a Workload and a Report."""
    budget_s: float
    """A stage may also use the time that earlier stages left over."""


STAGES = (
    Stage("kernels", "kvrelay.bench.gpu.checks:check_kernels", 110),
    Stage("tokens", "kvrelay.bench.gpu.tokens:check_tokens", 70),
    Stage("graphs", "kvrelay.bench.gpu.checks:check_graphs", 50),
    Stage("launches", "kvrelay.bench.gpu.launches:count_launches", 30),
    Stage("hand-off", "kvrelay.bench.gpu.serving:check_hand_off", 100),
    Stage("server-speed", "kvrelay.bench.gpu.serving:time_server", 150),
    Stage("device-speed", "kvrelay.bench.gpu.speeds:time_device", 70),
    Stage("quantized-kernels", "kvrelay.bench.gpu.quantized_kernels:check_quantized_kernels", 240),
    Stage("quantized-models", "kvrelay.bench.gpu.quantized_models:check_quantized_models", 340),
    Stage("compaction", "kvrelay.bench.gpu.compaction:check_compaction", 170),
    Stage("family-kernels", "kvrelay.bench.gpu.family_kernels:check_family_kernels", 330),
    Stage("family-models", "kvrelay.bench.gpu.family_models:check_family_models", 250),
)
DRY_RUN_SLOWDOWN = 4
"""A dry run's budgets are longer by this factor, since it may share a few slow cores with other tests."""
DRY_RUN_NOTE = "A dry run, on the CPU at a tiny size. None of these figures is a GPU's."
FIGURES_FILE, ERROR_FILE = "figures.jsonl", "error.txt"
LOG_TAIL_CHARACTERS = 12_000
KILL_WAIT_S = 3.0


def run_stages(stages: Sequence[Stage], file: Path, dry_run: bool) -> bool:
    """Run every stage, rewrite `file` after each, and return whether all of them passed."""
    results: list[dict[str, Any]] = []
    versions = {"kvrelay": VERSION, "python": platform.python_version()}
    versions |= {name: _installed_version(name) for name in ("torch", "triton", "transformers")}
    header = {"dry_run": dry_run, "note": DRY_RUN_NOTE if dry_run else None, "versions": versions}

    def save() -> bool:
        passed = len(results) == len(stages) and all(result["ok"] for result in results)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_text(json.dumps({"ok": passed, **header, "stages": results}, indent=2) + "\n")
            draft.replace(file)
        return passed

    passed = save()
    deadline = time.monotonic()
    if dry_run:
        print(DRY_RUN_NOTE, flush=True)
    for stage in stages:
        deadline += stage.budget_s * (DRY_RUN_SLOWDOWN if dry_run else 1)
        print(f"{stage.name} ...", flush=True)
        with tempfile.TemporaryDirectory(prefix="kvrelay-", ignore_cleanup_errors=True) as scratch:
            results.append(_run_stage(stage, Path(scratch), deadline - time.monotonic(), dry_run))
        passed = save()
        _show(results[-1])
    print(f"{sum(result['ok'] for result in results)} of {len(stages)} stages passed. The figures are in {file}.")
    return passed


def _run_stage(stage: Stage, scratch: Path, limit_s: float, dry_run: bool) -> dict[str, Any]:
    size = "dry-run" if dry_run else "full"
    command = [sys.executable, "-m", "kvrelay.bench.gpu.stage", stage.function, size, str(scratch), str(limit_s)]
    started = time.monotonic()
    log = scratch / "log.txt"
    (scratch / FIGURES_FILE).touch()
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_environment(dry_run),
            start_new_session=True,
        )
    try:
        error = _describe_exit(process.wait(limit_s), scratch / ERROR_FILE)
    except subprocess.TimeoutExpired:
        error = f"it was stopped after its {limit_s:.0f} s"
    finally:
        _kill_group(process)
    # The last line is empty, or it is a part of one that the stage was writing when it was stopped.
    *lines, _ = (scratch / FIGURES_FILE).read_text().split("\n")
    figures = [json.loads(line, parse_constant=str) for line in lines]  # JSON has no NaN, so it becomes a string.
    if wrong := [row["name"] for row in figures if not row.get("ok", True)]:
        error = "; ".join(filter(None, [f"wrong: {', '.join(wrong)}", error]))
    return {
        "name": stage.name,
        "ok": error is None,
        "dry_run": dry_run,
        "seconds": round(time.monotonic() - started, 1),
        "error": error,
        "figures": figures,
        "log": log.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:],
    }


def _environment(dry_run: bool) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVRELAY_")}
    checkout = str(Path(kvrelay.__file__).parents[1])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    environment["TRITON_INTERPRET"] = "1" if dry_run else "0"
    if dry_run:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _describe_exit(status: int, error_file: Path) -> str | None:
    if error_file.exists():
        return error_file.read_text()
    if status < 0:
        return f"its process was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited with status {status}" if status else None


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    """End the stage and its children. A process that is stuck in the GPU's driver is left behind."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    assert process.stdin
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(KILL_WAIT_S)


def _installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _show(result: dict[str, Any]) -> None:
    for row in result["figures"]:
        values = (f"{key}={value}" for key, value in row.items() if key != "name")
        print(f"  {row['name']}: {', '.join(values)}")
    verdict = "ok" if result["ok"] else f"FAILED: {result['error']}"
    print(f"{result['name']}, {result['seconds']} s: {verdict}", flush=True)
