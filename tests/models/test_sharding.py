"""Each family's weights and adapters, divided between ranks, give the logits of the whole model."""

import copy

import pytest
import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.lora import LowRank
from kvrelay.models.config import read_spec
from kvrelay.models.sites import lora_sites, module_name
from kvrelay.models.tensor_parallel import valid_degrees
from tests.support import families, quantized, tiny
from tests.support.engines import load
from tests.support.families import ONE_OF_EACH, TUNED, saved
from tests.support.quantized import PROMPT, logits_of
from tests.support.ranks import on_each, shards


def assert_equals_whole(folder, ranks, **options):
    whole = load(folder, "float32", "reference", **options)
    torch.testing.assert_close(on_each(ranks, logits_of), logits_of(whole), atol=5e-4, rtol=0)
    assert {rank.fingerprint for rank in ranks} == {whole.fingerprint}
    return whole


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_two_ranks_give_the_logits_and_the_cache_keys_of_one(name, tmp_path_factory):
    folder = saved(name, tmp_path_factory)
    ranks = shards(folder)
    whole = assert_equals_whole(folder, ranks)
    for own, state in zip(ranks[1].snapshot_states, whole.snapshot_states, strict=True):
        assert (own.heads * ranks[1].snapshot_slices, own.width) == (state.heads, state.width)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_ranks_that_hold_whole_experts_give_the_logits_and_the_cache_keys_of_one(name, tmp_path_factory):
    folder = saved(name, tmp_path_factory)
    ranks = shards(folder, enable_expert_parallel=True)
    count = assert_equals_whole(folder, ranks).spec.experts.count
    held = [list(rank._layers[-1].mlp.experts._experts) for rank in ranks]
    assert held == [list(range(count // 2)), list(range(count // 2, count))]


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("source", ["mxfp4", "fp8 blocks", "gptq in activation order", "on load"])
def test_quantized_experts_are_divided_without_changing_them(source, expert_parallel, tmp_path, tmp_path_factory):
    options = {"quantization": "int4"} if source == "on load" else {}
    if source == "on load":
        folder = saved("gpt_oss", tmp_path_factory)
    else:
        folder, _ = (
            quantized.write_mxfp4(tmp_path) if source == "mxfp4" else quantized.write(tmp_path, source, "qwen3_next")
        )
    assert_equals_whole(folder, shards(folder, enable_expert_parallel=expert_parallel, **options), **options)


@pytest.mark.parametrize(
    ("changes", "expert_parallel", "degrees"),
    [
        ({"model_type": "qwen3_next"}, False, [1, 2, 4, 8, 16]),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 2}, False, [1, 2]),
        ({"model_type": "mixtral"}, False, [1, 2, 4, 8, 16, 32]),
        ({"model_type": "mixtral"}, True, [1, 2, 4, 8]),
        (
            {"model_type": "gpt_oss", "intermediate_size": 96, "quantization_config": {"quant_method": "mxfp4"}},
            False,
            [1, 2],
        ),
    ],
    ids=str,
)
def test_every_rank_has_a_part_of_each_layer(changes, expert_parallel, degrees, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tiny.edit_config(tmp_path, **changes)
    assert valid_degrees(read_spec(tmp_path), expert_parallel) == degrees


def test_a_degree_that_would_split_a_key_head_is_refused(tmp_path_factory):
    with pytest.raises(SetupError, match=r"2 key heads of linear attention.*these do: 1, 2$"):
        shards(saved("qwen3_5", tmp_path_factory), 6)


@pytest.mark.parametrize(
    "name", ["gpt2", "gpt_neox", "gemma3_text", "deepseek_v3", "deepseek_v2 lite", "qwen3_next", "qwen3_5"]
)
def test_an_update_at_every_lora_site_of_two_ranks_equals_the_merged_weights(name, tmp_path):
    model = copy.deepcopy(families.peer(name)) if name in TUNED else tiny.random_model(name)
    ranks, factors = shards(tiny.save(model, tmp_path)), {}
    spec = ranks[0].spec
    modules = {module_name(spec, full_name): module for full_name, module in model.named_modules()}
    for module, site in lora_sites(spec).items():
        a, b = factors[module] = torch.randn(3, site.shape[1]) / 5, torch.randn(site.shape[0], 3) / 5
        modules[module].weight.data += (b @ a).T if site.transposed else b @ a
    for rank in ranks:
        updates = {}
        for module, site in rank.lora_sites.items():
            a, b = factors[module]
            update = LowRank(a[:, site.inputs], b[site.outputs], site.first_output)
            updates[site.site] = (*updates.get(site.site, ()), update)
        rank.adapters["all"] = rank.kernels.adapter(updates)
    logits = on_each(ranks, lambda rank: logits_of(rank, "all"))
    torch.testing.assert_close(logits, model(torch.tensor([PROMPT])).logits[0], atol=1e-3, rtol=0)
    linear = {name for name, module in modules.items() if type(module).__name__ in ("Linear", "Conv1D")}
    assert all("expert" in name or name.endswith(("kv_b_proj", "lm_head")) for name in linear - factors.keys())
