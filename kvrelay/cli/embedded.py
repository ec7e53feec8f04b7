"""The entry point of an `LLM`'s server. `kvrelay.client.server_process` starts it, and describes the messages."""

import gc
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from kvrelay.api.listeners import Addresses
from kvrelay.cli.launch import Progress, run_server
from kvrelay.client.server_process import STOP_TIMEOUT_S, Ready, Start
from kvrelay.errors import KvrelayError, SetupError

PARENT_POLL_S = 0.5


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    try:
        start: Start | None = channel.recv()
    except (EOFError, OSError):
        return
    if start is None:
        return
    progress = Progress(is_shown=start.progress)

    def reply(outcome: Ready | KvrelayError) -> None:
        with suppress(OSError):  # The parent has gone, and the other thread is stopping the server.
            channel.send(outcome)

    def on_ready(addresses: Addresses) -> None:
        progress("Ready")
        progress.is_shown = False
        reply(Ready(addresses.grpc, addresses.http))

    try:
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # The parent may already have gone.
            threading.Thread(target=_stop_with_parent, args=[channel, start], daemon=True).start()
            run_server(start.settings, progress, on_ready)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent answers an error by stopping the server.
    except KeyboardInterrupt:
        pass
    except KvrelayError as error:
        reply(error)
    except Exception as error:
        traceback.print_exc()
        reply(SetupError(f"the server failed with {type(error).__name__}: {error}"))
    shutil.rmtree(start.temporary_folder, ignore_errors=True)
    gc.freeze()  # The interpreter would otherwise walk every imported object several times as it exits.


def _stop_with_parent(channel: Connection, start: Start) -> None:
    # The socket stays open after the parent's death if a fork holds it, such as a worker of a DataLoader.
    while not channel.poll(PARENT_POLL_S) and os.getppid() == start.parent_pid:
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_TIMEOUT_S)
    shutil.rmtree(start.temporary_folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]))
