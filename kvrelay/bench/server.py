"""Runs `kvrelay serve` as a child process."""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kvrelay.errors import SetupError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READY = re.compile(r"Ready: gRPC on (\S+), HTTP on (\S+)")


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    address: str
    url: str
    startup_s: float

    def processes(self) -> list[psutil.Process]:
        """The server and every process under it."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


def peak_bytes(pid: int) -> int:
    """The most memory that a process has had resident, on Linux."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


@contextmanager
def running_server(model: str, flags: Sequence[str] = (), **process_options: Any) -> Iterator[Server]:
    """A server on free ports, which is stopped on the way out."""
    command = [sys.executable, "-m", "kvrelay", "serve", model, "--grpc-port=0", "--http-port=0", *flags]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **process_options) as process:
        try:
            assert process.stdout
            ready = next(filter(None, map(READY.match, process.stdout)), None)
            if ready is None:
                raise SetupError(f"kvrelay serve exited with status {process.wait()} before it was ready")
            yield Server(process, ready[1], ready[2], time.monotonic() - started)
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
