"""Compiles callers' grammars in a process of their own, to find out whether a worker can safely compile them.

llguidance bounds neither its stack nor its time: a schema with a long chain of `$ref`s is a segmentation fault.
A helper process therefore loads the vocabulary once, and forks a child with tight limits for each grammar.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref

import msgspec
import psutil
from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.errors import UnavailableError
from kvrelay.protocol.vocabulary import Vocabulary, new_matcher

MAX_COMPILE_S = 2
"""The processor time for compiling a grammar and computing its first mask."""
MAX_COMPILE_BYTES = 512 << 20
STACK_BYTES = 1 << 20
"""A worker's threads have larger stacks, so a grammar that compiles here cannot overflow theirs."""
STARTED = b"+"
TOO_COMPLEX = (
    f"is too complex or too deeply nested to compile within the limits of {MAX_COMPILE_S} s "
    f"and {MAX_COMPILE_BYTES >> 20} MiB"
)


class Task(msgspec.Struct):
    grammar: str
    converts: bool = False
    """Whether to convert the grammar from GBNF to Lark, and not to compile it."""


class Outcome(msgspec.Struct):
    problem: str = ""
    """Why the grammar cannot be used. It is empty if the grammar can."""
    lark: str = ""


class GrammarProcess:
    """The gateway's end of the helper, which starts on first use and exits with its owner. Threads may share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def run(self, task: Task) -> Outcome:
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as replies:
            try:
                with theirs, self._lock:
                    socket.send_fds(self._control(), [b"\0"], [theirs.fileno()])
                ours.sendall(msgspec.msgpack.encode(task))
                ours.shutdown(socket.SHUT_WR)
                reply = replies.read()
            except OSError:
                reply = b""
        if not reply.startswith(STARTED):
            raise UnavailableError("the process that compiles grammars has failed; the next request restarts it")
        try:
            return msgspec.msgpack.decode(reply[len(STARTED) :], type=Outcome)
        except msgspec.DecodeError:  # The child has crashed, or has been killed at a limit.
            return Outcome(TOO_COMPLEX)

    def _control(self) -> socket.socket:
        if not self._helper or self._helper[0].poll() is not None:
            control, theirs = socket.socketpair()
            with theirs:
                # A session of its own keeps a terminal's Ctrl-C from the helper.
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment, start_new_session=True
                )
            self._helper = process, control
            weakref.finalize(self, _stop, process, control)
            assert process.stdin
            with process.stdin:
                process.stdin.write(msgspec.msgpack.encode(self._vocabulary))
        return self._helper[1]


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def _serve(control: socket.socket) -> None:
    """Fork a child for each socket that arrives, until the gateway closes `control` or dies."""
    tokenizer: LLTokenizer | str
    try:
        tokenizer = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary).load()
    except ValueError as error:
        tokenizer = f"needs a tokenizer that llguidance can read, and this model's gave: {error}"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    threading.stack_size(STACK_BYTES)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _limit_this_process()
                    compiling = threading.Thread(target=_reply, args=(connection, tokenizer))
                    compiling.start()
                    compiling.join()
                finally:
                    os._exit(0)


def _limit_this_process() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A crash would print the caller's grammar into the log.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MAX_COMPILE_BYTES,) * 2)
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)


def _reply(connection: socket.socket, tokenizer: LLTokenizer | str) -> None:
    task = msgspec.msgpack.decode(connection.makefile("rb").read(), type=Task)
    connection.sendall(STARTED)
    outcome = _convert(task.grammar) if task.converts else _compile(task.grammar, tokenizer)
    connection.sendall(msgspec.msgpack.encode(outcome))


def _convert(grammar: str) -> Outcome:
    try:
        return Outcome(lark=any_to_lark(grammar))
    except RecursionError:
        return Outcome(TOO_COMPLEX)
    except Exception as error:  # The converter raises plain Exceptions.
        return Outcome(f"is neither Lark nor GBNF: {error}")


def _compile(grammar: str, tokenizer: LLTokenizer | str) -> Outcome:
    """`tokenizer` is a string if the vocabulary could not be loaded, and says why."""
    if isinstance(tokenizer, str):
        return Outcome(tokenizer)
    return Outcome(new_matcher(tokenizer, grammar).get_error())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
