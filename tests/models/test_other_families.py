"""Experts, windows, recurrent layers and the general back end against transformers, on tiny random weights."""

import functools
import json
import shutil

import pytest
import torch
import transformers

from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.errors import ModelError, SetupError
from kvrelay.kernels.select import select_kernels
from kvrelay.models.general.transformers_model import CACHE_ARGUMENTS
from kvrelay.models.select import load_model, select_spec
from kvrelay.protocol.job import Job, Sampling
from tests.support import tiny
from tests.support.engines import KERNEL_SETS, finish, load, reference, run, submit, tokens_of
from tests.support.families import FAMILIES, TUNED, expected, peer, saved
from tests.support.tiny import UP, edit_tensors

PROMPT = tiny.prompt(100, "other families")
CASES = [(name, kernels) for name in FAMILIES for kernels in (KERNEL_SETS if name in TUNED else ["auto"])]
RECURRENT = {"qwen3_next", "qwen3_5", "qwen3_5_moe", "brumby", "lfm2", "mamba", "mamba2", "rwkv"}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_greedy_tokens_and_logprobs_equal_transformers_beside_another_request(name, kernels, tmp_path_factory):
    model = load(saved(name, tmp_path_factory), "float32", kernels)
    assert model.backend == ("tuned" if name in TUNED else "general")
    assert (bool(model.snapshot_states), bool(model.immovable)) == (name in RECURRENT, name == "recurrent_gemma")
    engine = Engine(model, 256, chunk_tokens=57)
    submit(engine, PROMPT[::-1][:7], "other", max_tokens=20)
    events, tokens = run(engine, PROMPT, max_tokens=12, logprobs=0), expected(name, PROMPT, 12)
    assert tokens_of(events) == tokens
    logits = peer(name)(torch.tensor([[*PROMPT, *tokens]]), use_cache=False).logits[0, len(PROMPT) - 1 : -1]
    assert [e.sampled.logprob for e in events] == pytest.approx(
        logits.log_softmax(-1)[range(12), tokens].tolist(), abs=5e-4
    )


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3_text", "gpt_oss", "qwen3_next", "gemma2", "mamba"])
def test_bfloat16_keeps_the_cache_movable_and_stays_near_float32(name, tmp_path_factory):
    wide, narrow = (load(saved(name, tmp_path_factory), dtype) for dtype in ("float32", "bfloat16"))
    assert not narrow.immovable and narrow.fingerprint != wide.fingerprint
    [exact], [rounded] = (run(Engine(m, 256), PROMPT[:20], max_tokens=1, logprobs=20) for m in (wide, narrow))
    assert rounded.sampled.token in [token for token, _ in exact.sampled.likeliest[:3]]


@pytest.mark.parametrize("name", ["qwen3_next", "mamba"])
def test_a_prefix_is_reused_from_snapshots_and_one_is_taken_where_prompts_diverge(name, tmp_path_factory):
    engine = Engine(load(saved(name, tmp_path_factory)), 1024)

    def resident(prompt, count=1):
        events = run(engine, prompt, max_tokens=count)
        assert tokens_of(events) == expected(name, prompt, count)
        return events[0].stats.resident

    assert resident(PROMPT, 40) == 0
    assert resident([*PROMPT, *expected(name, PROMPT, 40), 7]) == 128
    assert resident(PROMPT) == 96
    assert [resident(PROMPT[:40] + tiny.prompt(30, seed)) for seed in range(2)] == [0, 32]
    assert not (engine.cache.pool.held or engine.cache.recurrent.pool.held)


@pytest.mark.parametrize(("pool_tokens", "slots"), [(96, 16), (4096, 3)])
def test_more_requests_than_blocks_or_slots_all_finish_rightly(pool_tokens, slots, tmp_path_factory):
    engine = Engine(load(saved("qwen3_next", tmp_path_factory)), pool_tokens, snapshot_slots=slots)
    prompts = [PROMPT[:17] + tiny.prompt(length, length) for length in (1, 14, 15, 16)]
    answers = [submit(engine, prompt, max_tokens=24)[1] for prompt in prompts]
    finish(engine)
    assert [tokens_of(events) for events in answers] == [expected("qwen3_next", prompt, 24) for prompt in prompts]
    assert not (engine.cache.pool.held or engine.cache.recurrent.pool.held)


def test_a_model_without_chunked_prefill_is_fed_a_token_at_a_time(tmp_path_factory, monkeypatch):
    kind = type(peer("mamba"))
    forward = kind.forward

    @functools.wraps(forward)
    def forgetful(self, input_ids, **arguments):
        if input_ids.shape[1] > 1:
            for name in CACHE_ARGUMENTS:
                arguments.pop(name, None)
        return forward(self, input_ids=input_ids, **arguments)

    tokens = expected("mamba", PROMPT, 4)
    monkeypatch.setattr(kind, "forward", forgetful)
    model = load_model(saved("mamba", tmp_path_factory), lambda name: select_kernels("cpu", "float32", name))
    assert not model.immovable and tokens_of(run(Engine(model, 256, 57), PROMPT, max_tokens=4)) == tokens


def test_state_that_a_chunk_would_lose_is_kept_even_where_bfloat16s_logits_hide_that(tmp_path):
    torch.manual_seed(0)
    config = tiny.config_for("mamba", state_size=8)
    model = load(tiny.save(transformers.AutoModelForCausalLM.from_config(config), tmp_path), "bfloat16")

    def state_after(chunk_tokens):
        engine = Engine(model, 256, chunk_tokens)
        run(engine, PROMPT[:97], max_tokens=1)
        [slot] = engine.cache.recurrent.pool.find(engine.cache.recurrent.pool.cached_keys())
        return [part.float() for part in model.layout.fixed_parts(engine.storage.snapshots.layers[0][slot].flatten())]

    assert all(a.dist(b) < 0.05 * a.norm() for a, b in zip(state_after(96), state_after(94), strict=True))


def test_background_reservations_leave_slots_for_other_requests(tmp_path_factory):
    engine = Engine(load(saved("qwen3_next", tmp_path_factory)), 4096, snapshot_slots=8)
    for number in range(8):
        job = Job(str(number), tiny.prompt(40, number), Sampling(max_tokens=2), "", background=True)
        engine.submit(job, Purpose.RECEIVE, lambda _: None)
    assert tokens_of(run(engine, PROMPT, max_tokens=2)) == expected("qwen3_next", PROMPT, 2)


def copy_of(name, tmp_path_factory, tmp_path):
    return shutil.copytree(saved(name, tmp_path_factory), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "t5"}, "model_type = t5, for which transformers has no causal model"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"architectures": ["Gemma2Model"]}, "none of them generates text"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 100}, "transformers cannot load"),
    ],
    ids=str,
)
def test_the_general_back_end_refuses_a_config_by_name(tmp_path_factory, tmp_path, changes, named):
    tiny.edit_config(folder := copy_of("gemma2", tmp_path_factory, tmp_path), **changes)
    with pytest.raises(ModelError, match=named):
        load(folder)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks the tensor {UP}"),
        (lambda tensors: tensors.update({UP + "_scale": torch.ones(1)}), "up_proj.weight_scale"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "I8: quantized"),
    ],
)
def test_the_general_back_end_makes_up_no_tensor_and_drops_none(tmp_path_factory, tmp_path, edit, named):
    edit_tensors(folder := copy_of("gemma2", tmp_path_factory, tmp_path), edit)
    with pytest.raises(ModelError, match=named):
        load(folder)


def test_the_general_fingerprint_follows_the_weights_and_not_the_folder(tmp_path_factory, tmp_path):
    folder, first = copy_of("gemma2", tmp_path_factory, tmp_path), load(saved("gemma2", tmp_path_factory))
    assert load(folder).fingerprint == first.fingerprint
    edit_tensors(other := shutil.copytree(folder, tmp_path / "other"), lambda tensors: tensors[UP][5, 5].add_(1))
    assert load(other).fingerprint != first.fingerprint


@pytest.mark.parametrize("name", ["deepseek_v3", "mamba"])
def test_a_pool_of_hidden_states_is_refused(name, tmp_path_factory):
    with pytest.raises(SetupError, match="pool_form hidden"):
        load(saved(name, tmp_path_factory), form="hidden")


def test_deepseeks_mtp_layer_and_remote_code_are_ignored(tmp_path_factory, tmp_path):
    folder = copy_of("deepseek_v3", tmp_path_factory, tmp_path)
    tiny.edit_config(folder, auto_map={"AutoModel": "own.Model"}, topk_method="noaux_tc", scoring_func="sigmoid")
    mtp_layer = {f"model.layers.3.{name}.weight": torch.ones(2) for name in ("eh_proj", "enorm")}
    edit_tensors(folder, lambda tensors: tensors.update(mtp_layer))
    assert load(folder).fingerprint == load(saved("deepseek_v3", tmp_path_factory)).fingerprint


def test_a_tuned_family_says_why_it_runs_on_the_general_back_end(tmp_path_factory, tmp_path, caplog):
    assert load(copy_of("llama with mish", tmp_path_factory, tmp_path)).backend == "general"
    assert "general back end, because config.json has hidden_act = mish" in caplog.text


def test_a_config_cannot_name_a_repository_of_kernels(tmp_path_factory, tmp_path):
    folder = copy_of("olmoe", tmp_path_factory, tmp_path)
    tiny.edit_config(folder, attn_implementation="some/kernels", experts_implementation="some/kernels")
    config = select_spec(folder).config
    assert (config._attn_implementation, config._experts_implementation) == (None, None)


def test_a_repositorys_code_runs_only_when_it_is_trusted(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = shutil.copytree(tiny_folder, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({json.dumps(str(mark))}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    tiny.edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"})
    assert load(folder).backend == "tuned"
    tiny.edit_config(folder, model_type="own")
    with pytest.raises(ModelError, match="--trust-remote-code"):
        select_spec(folder)
    assert not mark.exists()
    model = load_model(folder, lambda name: select_kernels("cpu", "float32", name), trust_code=True)
    assert mark.exists() and model.backend == "general"
    assert tokens_of(run(Engine(model, 256), PROMPT, max_tokens=4)) == reference(tiny_folder, PROMPT, max_tokens=4)
