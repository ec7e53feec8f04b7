"""A real server starts with its adapters, and a worker that is killed gets them back."""

import os
import signal
import time

import pytest

from kvrelay import LLM
from kvrelay.errors import SetupError
from tests.support import tiny
from tests.support.adapters import edit_config, peft_tokens, save_adapter
from tests.support.clusters import GREEDY

pytestmark = pytest.mark.slow

MODEL = tiny.random_model()
PROMPT = tiny.prompt(40, "served")


def test_adapters_of_the_settings_and_of_a_call_outlive_their_only_worker(tiny_folder, tmp_path, monkeypatch):
    folders = {name: save_adapter(MODEL, tmp_path / name, seed) for seed, name in enumerate(("given", "loaded"))}
    monkeypatch.chdir(tmp_path)
    with LLM(tiny_folder, prefill=0, device="cpu", dtype="float32", lora_modules={"given": "given"}) as llm:
        llm.load_lora("loaded", folders["loaded"])
        expected = {name: peft_tokens(MODEL, folder, PROMPT, 8) for name, folder in folders.items()}
        [worker] = llm.status().workers
        os.kill(worker.pid, signal.SIGKILL)
        while llm.status().ready:
            time.sleep(0.05)
        for name, tokens in expected.items():
            assert llm.generate(PROMPT, model=name, max_tokens=8, **GREEDY).choices[0].token_ids == tokens


def test_an_unsupported_adapter_stops_the_start(tiny_folder, tmp_path):
    edit_config(save_adapter(MODEL, tmp_path), use_dora=True)
    with pytest.raises(SetupError, match=r"--lora-modules sql: .*DoRA"):
        LLM(tiny_folder, prefill=0, device="cpu", lora_modules={"sql": tmp_path})
