"""The signals that stop `kvrelay serve`."""

import os
import signal
from contextlib import suppress


def stop_signals() -> list[signal.Signals]:
    """Return SIGINT and SIGTERM, and SIGHUP too unless nohup has set it to be ignored."""
    sighup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *sighup]


class StopRequest:
    """Turns each stop signal into a KeyboardInterrupt, and records it so that it cannot be lost.

    Python discards an exception that a signal handler raises inside a fork hook or a finalizer. Ray also replaces the
    SIGTERM handler while it starts. The interpreter writes each signal to the wakeup pipe whatever the handler does.
    """

    def __init__(self) -> None:
        self._signals = stop_signals()
        self._requested = False
        self._pipe, writer = os.pipe()
        for end in (self._pipe, writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in self._signals:
            signal.signal(number, signal.default_int_handler)

    def check(self) -> None:
        """Raise KeyboardInterrupt if a stop signal has ever arrived."""
        with suppress(BlockingIOError):
            self._requested |= any(number in self._signals for number in os.read(self._pipe, 1 << 16))
        if self._requested:
            raise KeyboardInterrupt
