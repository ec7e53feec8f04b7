"""Runs an `LLM`'s server as a child process. `kvrelay.cli.embedded` is the other end.

The two share a socket. The parent sends a `Start`, and the child answers with a `Ready` or a KvrelayError.
The child stops when anything more arrives, when the socket closes, or when the parent dies.
"""

import codecs
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, NamedTuple

from kvrelay.errors import KvrelayError, SetupError
from kvrelay.progress import can_draw_bars
from kvrelay.settings import Settings

ENTRY_MODULE = "kvrelay.cli.embedded"
STOP_TIMEOUT_S = 20.0
"""A server that takes longer to stop is killed."""
LAST_OUTPUT_S = 2.0


class Start(NamedTuple):
    settings: Settings
    progress: bool
    parent_pid: int
    temporary_folder: Path
    """Whichever process outlives the other deletes this."""


class Ready(NamedTuple):
    address: str
    url: str


class ServerProcess:
    """The child has a session of its own, so that Ctrl-C and a notebook's interrupt reach only the parent."""

    def __init__(self, progress: bool) -> None:
        self._progress = progress
        self._parent_pid = os.getpid()
        self._channel, childs_end = Pipe()
        with childs_end:
            self._process = subprocess.Popen(
                # -P keeps a file in the working directory, such as the user's own ray.py, from shadowing a module.
                [sys.executable, "-P", "-m", ENTRY_MODULE, str(childs_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[childs_end.fileno()],
                env=_environment(download_bars=progress and can_draw_bars()),
                start_new_session=True,
                bufsize=0,
            )
        self._folder = Path(tempfile.mkdtemp(prefix="kvrelay-llm-"))
        self._copier = threading.Thread(target=_copy_to_stderr, args=[self._process.stdout], daemon=True)
        self._copier.start()

    def start(self, settings: Settings) -> Ready:
        """Wait until the server accepts requests, or raise the error that it failed with."""
        if not (settings.state_dir or settings.ray_address):  # Other machines would keep their copies of the folder.
            settings = settings.model_copy(update={"state_dir": self._folder})
        try:
            self._channel.send(Start(settings, self._progress, self._parent_pid, self._folder))
            outcome: Ready | KvrelayError = self._channel.recv()
        except (EOFError, ConnectionError):
            status = self._wait()
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise SetupError(f"the server {ending} before it was ready; its output is on standard error") from None
        if isinstance(outcome, KvrelayError):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Return once the server's processes have ended. If this is interrupted, they end all the same."""
        if os.getpid() != self._parent_pid:  # A fork of the parent does not own the server.
            return
        with self._channel, suppress(OSError):
            self._channel.send(None)  # Closing is not enough, since a fork may hold the socket too.
        self._wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        if threading.current_thread() is not self._copier:  # The garbage collector may call this on any thread.
            self._copier.join(LAST_OUTPUT_S)

    def _wait(self) -> int:
        if self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_S)
            # The group is empty by now, unless the server has hung or was killed.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


def _environment(download_bars: bool) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.upper().startswith("KVRELAY_")}
    variables["PYTHONIOENCODING"] = "utf-8"
    if not download_bars:
        variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # The parent may have found kvrelay through its working directory, or by editing sys.path.
    root = str(Path(__file__).parents[2])
    if root not in (*site.getsitepackages(), site.getusersitepackages()):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [root, variables.get("PYTHONPATH")]))
    return variables


def _copy_to_stderr(output: IO[bytes]) -> None:
    """A notebook shows what is written to `sys.stderr`, and may not show what a child writes to the descriptor."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with output:
        while data := output.read(1 << 16):
            # The pipe must be drained even if `sys.stderr` is closed or None, or the server would block on it.
            with suppress(OSError, ValueError, AttributeError):
                sys.stderr.write(decoder.decode(data))
                sys.stderr.flush()
