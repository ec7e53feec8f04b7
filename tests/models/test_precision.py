"""`--dtype auto` keeps every bit of the weights."""

import re

import pytest
import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.select import select_kernels, vector_sets
from kvrelay.models.precision import is_lossless, suits_auto
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.settings import Settings
from kvrelay.worker.loading import load_engine, load_shard
from kvrelay.worker.resources import ResourceShare
from tests.support import families, tiny
from tests.support.engines import run

SHARE = ResourceShare("cpu", (), 64 << 30, 0.0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def saved(folder, dtype, **changes):
    tiny.random_model(**changes).to(dtype).save_pretrained(folder)
    return folder


def settings_for(folder, **changes):
    return Settings(model=str(folder), pool_tokens=64, **changes)


@pytest.mark.parametrize("stored", [FP16, FP32], ids=str)
@pytest.mark.parametrize("activation", ["silu", "mish"], ids=["tuned", "general"])
def test_auto_gives_the_logprobs_of_the_weights_as_they_are_stored(tmp_path, stored, activation):
    tiny.edit_config(saved(tmp_path, stored, hidden_act=activation), dtype="bfloat16")
    prompt, peer = tiny.prompt(30, "precision"), tiny.random_model(hidden_act=activation).to(stored)
    exact = tiny.random_model(hidden_act=activation)
    exact.load_state_dict(peer.state_dict())
    [event] = run(load_engine("decode-0", settings_for(tmp_path), SHARE), prompt, max_tokens=1, logprobs=0)
    expected = exact(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[event.sampled.token]
    assert event.sampled.logprob == pytest.approx(expected.item(), abs=2e-4)


@pytest.mark.skipif(not vector_sets(), reason="no vector kernels here")
@pytest.mark.parametrize(
    ("stored", "asked", "served"), [(BF16, "auto", BF16), (FP16, "auto", FP32), (FP16, "bfloat16", BF16)]
)
def test_a_worker_and_its_ranks_choose_alike(tmp_path, stored, asked, served):
    settings = settings_for(saved(tmp_path, stored), dtype=asked)
    assert load_engine("decode-0", settings, SHARE).model.kernels.dtype == served
    assert load_shard(settings, SHARE, TensorParallelGroup(1, 2))[0].kernels.dtype == served


def test_the_values_decide_and_not_their_type(tmp_path):
    tiny.edit_tensors(saved(tmp_path, BF16), lambda tensors: tensors.update({k: v.float() for k, v in tensors.items()}))
    assert is_lossless(tmp_path, BF16)
    tiny.edit_tensors(tmp_path, lambda tensors: tensors["model.norm.weight"][-1:].fill_(1.001))
    assert not is_lossless(tmp_path, BF16)


@pytest.mark.parametrize(
    ("name", "activation", "served"),
    [("mixtral", "silu", BF16), ("qwen3_next", "silu", BF16), ("mixtral", "mish", FP32)],
)
def test_float32_routers_and_decay_rates_widen_a_model_only_on_the_general_back_end(tmp_path, name, activation, served):
    wide = re.compile(r"gate\.|conv1d|A_log")
    families.peer(name).save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, hidden_act=activation)
    tiny.edit_tensors(tmp_path, lambda all: all.update({n: t.to(BF16) for n, t in all.items() if not wide.search(n)}))
    assert load_engine("decode-0", settings_for(tmp_path, dtype="auto"), SHARE).model.kernels.dtype == served


def test_tensors_that_are_never_rounded_do_not_widen_the_model(tmp_path):
    names = ("_orig_mod.v_head.summary.bias", "model.rotary_emb.inv_freq", "model.mlp.gate.e_score_correction_bias")
    tiny.edit_tensors(saved(tmp_path, BF16), lambda tensors: tensors.update({n: torch.tensor([1.001]) for n in names}))
    assert is_lossless(tmp_path, BF16)


@pytest.mark.parametrize(
    ("gpu_has_bf16", "stored", "served"),
    [(True, BF16, BF16), (True, FP16, FP16), (True, FP32, FP32), (False, BF16, FP32), (False, FP16, FP16)],
)
def test_a_gpu_keeps_sixteen_bits_only_where_they_are_enough(monkeypatch, gpu_has_bf16, stored, served):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: gpu_has_bf16)
    assert select_kernels("cuda", name="reference", is_lossless=lambda dtype: dtype == stored).dtype == served


@pytest.mark.parametrize("model_type", ["gemma3", "gemma3_text"])
def test_gemma_3_never_runs_in_float16(tmp_path, model_type):
    assert suits_auto(saved(tmp_path, FP16), FP16)
    tiny.edit_config(tmp_path, model_type=model_type, architectures=None)
    assert not suits_auto(tmp_path, FP16)
    with pytest.raises(SetupError, match=r"float16.*overflow; use bfloat16"):
        load_engine("decode-0", settings_for(tmp_path, dtype="float16"), SHARE)
