"""`kvrelay.LLM` serves a script or a notebook, and leaves no process behind."""

import builtins
import contextlib
import io
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest

import kvrelay
from kvrelay import (
    LLM,
    AsyncClient,
    AuthenticationError,
    BatchError,
    Client,
    DeadlineExceededError,
    InvalidRequestError,
    KvrelayError,
    UnavailableError,
)
from tests.docs.blocks import ROOT, blocks_of
from tests.support import tiny
from tests.support.clusters import GREEDY, assert_clean
from tests.support.engines import reference
from tests.support.http import exchange

slow = pytest.mark.slow

STRAY = {"KVRELAY_API_KEY": "stray", "KVRELAY_CONFIG": "absent.yaml", "KVRELAY_ALLOW_ANONYMOUS": "1"}
LONG = {"max_tokens": 900, "n": 64, "ignore_eos": True}

# This has no `__main__` guard. Its fork holds every descriptor, and outlives it.
SCRIPT = """
import os, sys, time
import kvrelay

llm = kvrelay.LLM(sys.argv[1], prefill=0, device="cpu")
try:
    for _ in llm.stream("hi", max_tokens=900, n=64, ignore_eos=True):
        print("running", flush=True)
        time.sleep(300)
except KeyboardInterrupt:
    print(len(llm.generate(["a", "b"], max_tokens=1)), "torch" in sys.modules, flush=True)
llm._channel.close()
if not (fork := os.fork()):
    sys.stdin.read()
    os._exit(0)
print(fork, flush=True)
time.sleep(300)
"""

# This is the real entry point, around a server that has one child process and no Ray or model.
STAND_IN = """
import os, signal, subprocess, sys, time
from kvrelay.api.listeners import Addresses
from kvrelay.cli import embedded

def run_server(settings, progress, on_ready):
    if settings.model == "raises":
        raise OSError("no space left")
    if settings.model == "hangs":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "300"])
    if settings.model == "crashes":
        print(child.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        on_ready(Addresses("127.0.0.1:0", ""))
        time.sleep(300)
    finally:
        child.kill()
        child.wait()

embedded.run_server = run_server
embedded.main(int(sys.argv[1]))
"""
NEVER_CLOSED = """
import os, sys
from kvrelay import LLM
from kvrelay.client import server_process

server_process.ENTRY_MODULE = "stand_in"
llm = LLM("model")
if not os.fork():
    sys.exit()
os.wait()
print(flush=True)
sys.stdin.read()
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def running(processes, after_s=0):
    """Return the processes that still run, once none does or the time is up."""

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + after_s
    while (alive := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


@contextlib.contextmanager
def ctrl_c_when(condition):
    """Expect the block to be interrupted by a SIGINT, which is sent once the condition holds."""
    done = threading.Event()

    def interrupt():
        while not done.wait(0.02):
            if condition():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                break

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    """An LLM that started among stray variables. Closing it must leave nothing behind."""
    others = descendants()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in STRAY.items():
            patch.setenv(name, value)
        llm = LLM(tiny_folder, prefill=0, device="cpu", dtype="float32", served_model_name="tiny", revision=None)
    with llm:
        family = descendants() - others
        yield llm
    assert len(family) > 3 and not running(family)
    llm.close()
    with pytest.raises(UnavailableError, match="has been closed"):
        llm.generate(["hi"])


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Make LLMs start the stand-in server, and return their TMPDIR."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("kvrelay.client.server_process.ENTRY_MODULE", "stand_in")
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    return scratch


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"pool_token": 64}, "pool_token: is not a setting; did you mean pool_tokens"),
        ({"_env_file": ".env"}, "_env_file: is not a setting"),
        ({"dtype": "int3"}, "dtype: .*'bfloat16'"),
        ({"host_cache": "plenty"}, "host_cache: "),
        ({"allow_anonymous": True}, "allow_anonymous: .*kvrelay serve"),
        ({"detach": True}, "detach: "),
        ({"by_role": True}, "needs --ray-address"),
        ({"model": object()}, "model: should be a name"),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(settings, complaint, monkeypatch):
    monkeypatch.delattr("kvrelay.client.server_process.ServerProcess.start")
    with pytest.raises(InvalidRequestError, match=complaint):
        LLM(**{"model": "model"} | settings)


@slow
def test_a_list_is_answered_in_order_and_tokens_or_messages_are_one_prompt(llm, tiny_folder):
    prompts = [tiny.prompt(300 - 7 * number, number) for number in range(40)]
    answers = llm.generate(iter(prompts), max_tokens=3, **GREEDY)
    assert [answer.usage.prompt_tokens for answer in answers] == list(map(len, prompts))
    assert answers[5].choices[0].token_ids == reference(tiny_folder, prompts[5], max_tokens=3)
    chat = [{"role": "user", "content": "hi"}]
    for one in ("hi", [1, 2], np.array([1, 2]), chat):
        assert isinstance(llm.generate(one, max_tokens=1), kvrelay.Completion)
    for several in ([], ["hi"], ("hi", [1, 2], chat), np.array([[1, 2], [3, 4]]), [np.array([1, 2])]):
        assert len(llm.generate(several, max_tokens=1)) == len(several)


@slow
def test_each_prompt_may_have_its_own_seed(llm):
    texts = [answer.text for answer in llm.generate(["hi"] * 3, max_tokens=20, seed=[1, 2, 1])]
    assert texts[0] == texts[2] != texts[1] == llm.generate("hi", max_tokens=20, seed=2).text
    with pytest.raises(InvalidRequestError, match="seed"):
        llm.generate(["hi"] * 3, seed=[1, 2])


@slow
def test_a_failure_keeps_the_other_prompts_answers(llm):
    with pytest.raises(BatchError, match=r"1 of 3 prompts failed.*prompt 1: prompt: is empty") as failure:
        llm.generate([[1], "", [1, 2, 3]], max_tokens=1)
    error = pickle.loads(pickle.dumps(failure.value))
    assert [answer and answer.usage.prompt_tokens for answer in error.completions] == [1, None, 3]
    assert {index: found.field for index, found in error.errors.items()} == {1: "prompt"}
    with pytest.raises(BatchError) as failure:
        llm.generate(["a", "b"], timeout=0, **LONG)
    assert [type(found) for found in failure.value.errors.values()] == [DeadlineExceededError] * 2


@slow
async def test_a_bar_is_drawn_on_a_terminal_and_in_a_notebook_but_not_in_a_pipe(llm, monkeypatch):
    def shown(stream):
        with contextlib.redirect_stderr(stream):
            llm.generate(["a", "b"], max_tokens=1)
        return stream.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    assert "2/2" in shown(Terminal()) and shown(io.StringIO()) == ""
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    _, first, *_, last = shown(io.StringIO()).split("\r")
    assert "0/2" in first and "2/2" in last and last.endswith("\n")


@slow
def test_only_its_own_key_is_accepted(llm):
    for key in (None, STRAY["KVRELAY_API_KEY"]):
        with Client(llm.address, api_key=key) as stranger, pytest.raises(AuthenticationError):
            stranger.generate("hi", max_tokens=1)
    with openai.OpenAI(base_url=f"{llm.url}/v1", api_key=llm.api_key) as sdk:
        assert sdk.completions.create(model="tiny", prompt="hi", max_tokens=1).usage.completion_tokens == 1
    worker = psutil.Process(llm.status().workers[0].pid)
    [server] = [process for process in worker.parents() if process.ppid() == os.getpid()]
    assert llm.api_key not in str([server.cmdline(), server.environ()])


@slow
def test_its_contexts_stay_out_of_the_users_state_folder(llm):
    context = llm.create_context("A prefix that only this LLM knows.")
    assert llm.list_contexts() == [context]
    stored = [file.read_bytes() for file in Path(os.environ["XDG_STATE_HOME"]).rglob("contexts.sqlite*")]
    assert context.id.encode() not in b"".join(stored)
    llm.delete_context(context.id)


@slow
@pytest.mark.parametrize("prompt", ["hi", ["a", "b"]])
async def test_ctrl_c_cancels_the_call_and_the_llm_goes_on(llm, prompt):
    async def cancelled():
        _, _, metrics = await exchange(f"{llm.url}/metrics", key=llm.api_key)
        return float(re.search(r'requests_total{.*"cancelled".*} (.*)', metrics)[1])

    before = await cancelled()
    with ctrl_c_when(lambda: llm.status().workers[0].blocks_held):
        llm.generate(prompt, **LONG)
    async with AsyncClient(llm.address, api_key=llm.api_key) as client:
        await assert_clean(client)
    assert llm.generate("hi", max_tokens=1).usage.completion_tokens == 1 and await cancelled() > before


@slow
def test_the_example_in_the_docs_runs(llm, monkeypatch, capsys):
    [block] = [block for block in blocks_of(ROOT / "docs/serving.md") if "LLM(" in block.code]
    monkeypatch.setattr(kvrelay, "LLM", lambda *_, **__: contextlib.nullcontext(llm), raising=False)
    exec(block.code, {})
    assert capsys.readouterr().out.count("\n") >= 3


@slow
def test_a_script_runs_beside_another_llm_survives_ctrl_c_and_leaves_nothing_after_kill_9(llm, tiny_folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (scratch := tmp_path / "tmp").mkdir()
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, tmp_path / "script.py", tiny_folder],
            env=os.environ | {"TMPDIR": str(scratch)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as script,
    ):
        try:
            assert script.stdout.readline() == "running\n"
            assert llm.generate("hi", max_tokens=1).usage.completion_tokens == 1
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == "2 False\n"
            fork = psutil.Process(int(script.stdout.readline()))
            family = descendants(script.pid) - {fork}
        finally:
            script.kill()
        assert len(family) > 3 and not running(family, after_s=60) and running([fork])
    assert not list(scratch.glob("kvrelay*")) and "decode-0 is up" in (tmp_path / "log").read_text()


@slow
def test_the_servers_own_error_is_raised(tmp_path, capfd):
    before = descendants()
    with pytest.raises(KvrelayError, match="only a model on the hub has revisions"):
        LLM(tmp_path, revision="main", progress=False)
    assert descendants() <= before and capfd.readouterr() == ("", "")


@slow
def test_ctrl_c_while_ray_starts_leaves_no_process(tiny_folder):
    before, family = descendants(), set()

    def ray_is_starting():
        family.update(descendants() - before)
        return len(running(family)) >= 3

    with ctrl_c_when(ray_is_starting):
        LLM(tiny_folder, prefill=0)
    assert not running(family) and descendants() <= before


@slow
@pytest.mark.parametrize("model", ["stops", "hangs"])
def test_garbage_collection_ends_the_server_even_if_it_hangs(stand_in, monkeypatch, model):
    monkeypatch.setattr("kvrelay.client.server_process.STOP_TIMEOUT_S", 0.5 if model == "hangs" else 60)
    before = descendants()
    llm = LLM(model)
    family = descendants() - before
    del llm
    assert len(family) == 2 and not running(family, after_s=5) and not list(stand_in.iterdir())


@slow
def test_an_unexpected_error_at_start_up_is_raised_and_its_traceback_is_shown(stand_in, capsys):
    with pytest.raises(KvrelayError, match="OSError: no space left"):
        LLM("raises")
    assert "Traceback" in capsys.readouterr().err


@slow
def test_a_server_that_is_killed_as_it_starts_is_an_error_and_its_children_end(stand_in, capsys):
    with pytest.raises(KvrelayError, match="killed by signal 9 before it was ready"):
        LLM("crashes")
    child = int(capsys.readouterr().err)
    assert not running([process for process in psutil.process_iter() if process.pid == child], after_s=5)
    assert not list(stand_in.iterdir())


@slow
def test_the_server_outlives_a_fork_and_ends_before_the_interpreter(stand_in):
    with subprocess.Popen(
        [sys.executable, "-c", NEVER_CLOSED], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as script:
        script.stdout.readline()
        family = running(descendants(script.pid))
    assert script.returncode == 0 and len(family) == 2 and not running(family)
