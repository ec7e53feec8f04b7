"""Starts the two ends of a benchmark's link as child processes, each on its own cores and without Ray."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from kvrelay.errors import SetupError
from kvrelay.worker.cores import split_cores, usable_cores

Message = TypeVar("Message")

ERROR_PREFIX = "kvrelay: "


@dataclass(frozen=True)
class Host:
    cores: tuple[int, ...]
    address: str = "127.0.0.1"
    wrapper: tuple[str, ...] = ()
    """This prefix makes a command run on the host, as `ip netns exec NAME` does."""


def two_hosts() -> tuple[Host, Host]:
    source, receiver = map(Host, split_cores(usable_cores(), 2))
    return source, receiver


class ChildProcess:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def read(self, kind: type[Message]) -> Message:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b"{"):  # UCX prints its warnings to stdout too.
                return msgspec.json.decode(line, type=kind)
            if line.startswith(ERROR_PREFIX.encode()):
                raise SetupError(line.decode().removeprefix(ERROR_PREFIX).strip())
            sys.stderr.buffer.write(line)
        raise SetupError(f"a benchmark's process exited with status {self._process.wait()}")


@contextmanager
def child(host: Host, secret: bytes, part: str, **arguments: Any) -> Iterator[ChildProcess]:
    """Run the function `part` of kvrelay.bench.child. It exits when its stdin closes, so it cannot outlive us."""
    encoded = msgspec.json.encode({"host": host.address, "cores": host.cores} | arguments).decode()
    command = [*host.wrapper, sys.executable, "-m", "kvrelay.bench.child", part, encoded]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdin
            os.write(process.stdin.fileno(), secret.hex().encode() + b"\n")  # A command line would show it to all.
            yield ChildProcess(process)
        finally:
            process.kill()
