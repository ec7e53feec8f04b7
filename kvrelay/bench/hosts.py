"""The two ends of a benchmark's link, each a child process on its own cores. No Ray is involved."""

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

Answer = TypeVar("Answer")

PROBLEM = "kvrelay: "


@dataclass(frozen=True)
class Host:
    cores: tuple[int, ...]
    address: str = "127.0.0.1"
    wrapper: tuple[str, ...] = ()
    """A command that runs another there, such as `ip netns exec NAME`."""


def two_hosts() -> tuple[Host, Host]:
    source, receiver = map(Host, split_cores(usable_cores(), 2))
    return source, receiver


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def read(self, kind: type[Answer]) -> Answer:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b"{"):  # UCX writes its warnings here too
                return msgspec.json.decode(line, type=kind)
            if line.startswith(PROBLEM.encode()):
                raise SetupError(line.decode().removeprefix(PROBLEM).strip())
            sys.stderr.buffer.write(line)
        raise SetupError(f"a benchmark's process exited with status {self._process.wait()}")


@contextmanager
def child(host: Host, secret: bytes, part: str, **arguments: Any) -> Iterator[Child]:
    """Run a part of kvrelay.bench.child. It ends when its standard input does, so it cannot outlive us."""
    described = msgspec.json.encode({"host": host.address, "cores": host.cores} | arguments).decode()
    command = [*host.wrapper, sys.executable, "-m", "kvrelay.bench.child", part, described]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdin
            os.write(process.stdin.fileno(), secret.hex().encode() + b"\n")  # anyone could read it in a command line
            yield Child(process)
        finally:
            process.kill()
