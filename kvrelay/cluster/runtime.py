"""Starts or joins Ray, and removes its processes and files afterwards."""

import contextlib
import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from kvrelay.cluster.orphan_cleanup import cleanup_on_crash, descendants_of, kill_processes
from kvrelay.cluster.ray_start import shortened_start
from kvrelay.cluster.stopping import stop_signals
from kvrelay.errors import SetupError
from kvrelay.transport.interfaces import is_loopback

NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray may still report that they are off. Nothing listens on port 0.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",
}
PRIVATE_CLUSTER = {
    # Ray reads this at import. It then binds loopback alone, and does not probe 8.8.8.8 for its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's default of 15, a worker gets a thirtieth of a core that another process also wants.
    "RAY_worker_niceness": "0",
    # Ray would otherwise start an idle Python process for every core, and wait for them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
DETACHED_NAMESPACE = "kvrelay"
SMALLEST_OBJECT_STORE_BYTES = 80 << 20
LONGEST_TMPDIR_BYTES = 20
"""The path of a Unix socket holds 103 bytes on macOS and 107 on Linux. Our folder and Ray's own names take 83."""


@contextlib.contextmanager
def ray_runtime(
    address: str | None, detached: bool = False, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[dict[str, str]]:
    """Join the cluster at `address`, or run a private one. Yield the environment variables that actors must set.

    Call this on the main thread, before anything imports Ray. `meanwhile` may be called while a private cluster starts.
    """
    os.environ.update(NO_REPORTS if address else NO_REPORTS | PRIVATE_CLUSTER)
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Otherwise a late call would start Ray without these settings.
    _keep_loopback_from_proxies()
    # A shell that execs the server hands it its own children, such as a sidecar or the `tee` of a log.
    inherited = [child.pid for child in psutil.Process().children()]
    with contextlib.ExitStack() as stack:
        folder = None if address else stack.enter_context(_private_folder(inherited))
        stack.callback(_shut_down, inherited)
        with _sigterm_as_interrupt():
            if folder:
                _start_private(folder, meanwhile)
            else:
                _join(address, detached)
        yield {} if address else {"HOME": str(Path.home())}


def check_ray_is_encrypted() -> None:
    """Refuse a Ray cluster that would carry the keys and the cluster's secret between hosts in the clear."""
    import ray

    uses_tls = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
    if not (uses_tls or is_loopback(ray.util.get_node_ip_address())):
        raise SetupError(
            "this Ray cluster does not use TLS, and keys and contexts pass through it; start it with RAY_USE_TLS=1 "
            "as docs/deployment.md describes, or add --allow-plaintext"
        )


def _keep_loopback_from_proxies() -> None:
    """Add loopback to `no_proxy`. Ray's calls between nodes ignore proxies, but its metrics and reports use them."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [listed, "127.0.0.1,::1,localhost"]))


@contextlib.contextmanager
def _private_folder(inherited: list[int]) -> Iterator[Path]:
    """Yield a folder of mode 700 for Ray's home, logs and sockets. Ray opens its own folders to every user."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > LONGEST_TMPDIR_BYTES:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(prefix="kvrelay-", dir=parent) as name, cleanup_on_crash(Path(name), inherited):
        yield Path(name).absolute()


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Turn the SystemExit from Ray's SIGTERM handler into a KeyboardInterrupt, and restore our handler afterwards."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit as ending:
        if ending.code == signal.SIGTERM:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)


def _join(address: str | None, detached: bool) -> None:
    import ray

    try:
        namespace = DETACHED_NAMESPACE if detached else None
        ray.init(address=address, namespace=namespace, logging_level=logging.ERROR, log_to_driver=not detached)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from error


def _start_private(home: Path, meanwhile: Callable[[], object]) -> None:
    import ray

    # Ray asks the clouds' metadata addresses where it is running, unless this file is in its home.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    real_home = str(Path.home())
    # Python finds packages installed with --user through HOME, so Ray's processes are told where they are.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(home)
    try:
        with shortened_start(meanwhile):
            ray.init(
                address="local",
                _temp_dir=str(home / "r"),  # Ray makes this folder's mode 777, so it cannot be the private one itself.
                include_dashboard=False,
                object_store_memory=SMALLEST_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
    finally:
        os.environ["HOME"] = real_home


def _shut_down(inherited: list[int]) -> None:
    import ray

    # A second Ctrl-C must not cut this short.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in stop_signals()}
    descendants = descendants_of(psutil.Process(), inherited)
    try:
        ray.shutdown()
    finally:
        kill_processes(descendants)
        for number, handler in handlers.items():
            signal.signal(number, handler)
