"""The entry point of a stage's process. It writes each row of figures at once, so that a later crash loses none."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

from kvrelay.bench.gpu.supervisor import ERROR_FILE, FIGURES_FILE

STACKS_BEFORE_LIMIT_S = 2.0


@dataclass(frozen=True)
class Report:
    """Records a row of figures, from any of the stage's processes. A row with `ok=False` fails the stage."""

    file: Path

    def __call__(self, name: str, **figures: object) -> None:
        rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in figures.items()}
        with self.file.open("a") as opened:
            opened.write(json.dumps({"name": name, **rounded}) + "\n")


def _run(function: str, dry_run: bool, scratch: Path) -> None:
    # The import is here so that a failure to load torch is reported as the stage's error.
    from kvrelay.bench.gpu.workload import Workload

    workload = Workload.of(dry_run, scratch)
    report = Report(scratch / FIGURES_FILE)
    report("device", model=workload.device_name)
    pkgutil.resolve_name(function)(workload, report)


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main(function: str, size: str, scratch: str, limit_s: str) -> None:
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    faulthandler.dump_traceback_later(max(float(limit_s) - STACKS_BEFORE_LIMIT_S, 1.0))
    try:
        _run(function, size == "dry-run", Path(scratch))
    except Exception as error:
        traceback.print_exc()
        Path(scratch, ERROR_FILE).write_text(f"{type(error).__name__}: {error}")
        os._exit(1)
    os._exit(0)  # An orderly exit would wait for threads and for the device.


if __name__ == "__main__":
    main(*sys.argv[1:])
