"""Runs `kvrelay serve` as a child process."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from kvrelay.errors import SetupError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_TOKEN_A_STEP = "--speculation=off"
"""Benchmarks and tests pass this flag if they time single steps, or must act before a repeated answer ends."""
READY = re.compile(r"Ready: gRPC on (\S+), HTTP on (\S+)")


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    address: str
    url: str

    def processes(self) -> list[psutil.Process]:
        """Return the server's process and all of its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


@contextmanager
def running_server(model: str, flags: Sequence[str] = (), **process_options: Any) -> Iterator[Server]:
    """Start a server on free ports, wait until it is ready, and stop it when the context exits."""
    command = [sys.executable, "-m", "kvrelay", "serve", model, "--grpc-port=0", "--http-port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **process_options) as process:
        try:
            assert process.stdout
            ready = next(filter(None, map(READY.match, process.stdout)), None)
            if ready is None:
                raise SetupError(f"kvrelay serve exited with status {process.wait()} before it was ready")
            yield Server(process, ready[1], ready[2])
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
