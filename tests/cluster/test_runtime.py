"""Ray starts in unusual environments, and leaves no process or file behind."""

import contextlib
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kvrelay import Client
from kvrelay.api.listeners import check_listening
from kvrelay.bench.server import running_server
from kvrelay.cluster.orphan_cleanup import POLL_INTERVAL_S
from kvrelay.cluster.runtime import check_ray_is_encrypted
from kvrelay.errors import SetupError
from kvrelay.settings import Settings

LOST_SIGNAL = """
import os, signal, sys
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Ray reads this at import. No real Ray may start.
import ray
from kvrelay.cli.app import main

def init(**options):
    # Ray installs this handler, and then forks. Python discards what a handler raises in a fork hook.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))
    os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))
    if not os.fork():
        os._exit(0)

ray.init = init
main()
"""


# This starts a sidecar with a child of its own, and then a runtime whose one process stands in for Ray's.
WITH_SIDECAR = """
import subprocess, sys, types
from kvrelay.cluster import runtime

def init(**options):
    print(subprocess.Popen(["sleep", "60"]).pid, flush=True)

sys.modules["ray"] = types.SimpleNamespace(init=init, shutdown=lambda: None)
sidecar = subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE, text=True)
print(sidecar.pid, sidecar.stdout.readline(), end="")
with runtime.ray_runtime(None):
    sys.stdin.read()
"""

# This is `kvrelay serve`, except that Ray's start prints a line and then blocks until standard input closes.
STILL_STARTING = """
import sys, types
from kvrelay.cli.app import main

def init(**options):
    print(flush=True)
    sys.stdin.read()
    sys.exit()

sys.modules["ray"] = types.SimpleNamespace(init=init, shutdown=lambda: None)
main()
"""


def running(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_children_that_the_server_inherited_outlive_it(killed):
    with subprocess.Popen(
        [sys.executable, "-c", WITH_SIDECAR], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        pids = (server.stdout.readline() + server.stdout.readline()).split()
        *inherited, own = (psutil.Process(int(pid)) for pid in pids)
        if killed:
            time.sleep(5 * POLL_INTERVAL_S)  # The cleanup process must have listed the processes once.
            server.kill()
    deadline = time.monotonic() + 30
    while running([own]) and time.monotonic() < deadline:
        time.sleep(0.1)
    survivors = running([*inherited, own])
    for process in survivors:
        process.kill()
    assert survivors == inherited


@pytest.mark.slow
def test_a_signal_whose_exception_is_discarded_still_stops_the_server(tiny_folder):
    command = [sys.executable, "-c", LOST_SIGNAL, "serve", tiny_folder, "--grpc-port=0", "--http-port=0"]
    done = subprocess.run(command, env=os.environ | {"KVRELAY_API_KEY": "hush"}, capture_output=True, text=True)
    assert "Exception ignored" in done.stderr
    assert done.returncode == 0 and "Interrupted" in done.stderr and "Loading" not in done.stderr
    assert "Taking keys from KVRELAY_API_KEY" in done.stderr and "hush" not in done.stderr


@pytest.mark.slow
def test_a_second_server_is_refused_the_port_of_one_that_is_still_starting(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", STILL_STARTING, "serve", tiny_folder, "--grpc-port=0", f"--http-port={port}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline()
        with pytest.raises(SetupError, match="--http-port"):
            check_listening(Settings(model="m", grpc_port=0, http_port=port))


@pytest.mark.slow
def test_it_starts_with_a_long_tmpdir_and_proxies_in_a_private_folder_that_kill_9_does_not_leave(tiny_folder, tmp_path):
    (long := tmp_path / ("x" * 60)).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxies = dict.fromkeys(
            ("http_proxy", "https_proxy", "grpc_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}"
        )
        variables = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        variables |= proxies | {"TMPDIR": str(long)}
        with running_server(str(tiny_folder), ["--prefill=0"], env=variables) as server:
            with Client(server.address) as client:
                assert client.generate("hi", max_tokens=2).usage.completion_tokens
            family = server.processes()
            raylet = next(process for process in family if process.name() == "raylet")
            folder = Path(raylet.environ()["HOME"])
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and list(folder.glob("*/session_*/logs/raylet.out"))
            server.process.send_signal(signal.SIGKILL)
            deadline = time.monotonic() + 30
            while running(family) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert not running(family) and not folder.exists() and not list(long.glob("kvrelay*"))
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            print(proxy.accept()[0].recv(200))


@pytest.mark.parametrize(
    ("node", "tls", "refused"), [("127.0.0.1", "0", False), ("10.0.0.1", "1", False), ("10.0.0.1", "0", True)]
)
def test_a_ray_cluster_beyond_loopback_must_use_tls(monkeypatch, node, tls, refused):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: node)
    monkeypatch.setenv("RAY_USE_TLS", tls)
    with pytest.raises(SetupError, match="--allow-plaintext") if refused else contextlib.nullcontext():
        check_ray_is_encrypted()
