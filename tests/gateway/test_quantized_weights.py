"""Quantized weights through a disaggregated cluster: restores, tensor parallelism and weight updates."""

import asyncio
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

import kvrelay
from kvrelay.engine.engine import Engine
from kvrelay.models.quantization.footprint import loaded_bytes
from tests.support import quantized, tiny
from tests.support.clusters import GREEDY, local_cluster
from tests.support.engines import load, run, tokens_of

UP = tiny.UP.removesuffix(".weight")


async def assert_restores(cluster, model):
    """Check that a remote prefill gives the tokens of `model` alone, whether KV cache or hidden states travel."""
    for method in ("kv", "hidden"):
        prompt = tiny.prompt(50, method)
        answer = await cluster.client.generate(prompt, max_tokens=4, route="remote", restore=method, **GREEDY)
        expected = await asyncio.to_thread(run, Engine(model, 64), prompt, max_tokens=4)
        assert answer.choices[0].token_ids == tokens_of(expected)
        assert getattr(answer.report.tokens, method) == len(prompt)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "family", "prefill_tp", "decode_tp"),
    [("gptq in activation order", "llama", 1, 2), ("fp8 blocks", "deepseek_v3", 2, 1)],
)
async def test_ranks_that_cut_groups_restore_and_update_a_quantized_checkpoint(
    tmp_path, name, family, prefill_tp, decode_tp
):
    shape = {"num_key_value_heads": 4}
    first, later = (quantized.write(tmp_path / str(seed), name, family, seed, **shape) for seed in (0, 1))
    async with local_cluster(first[0], prefill_tp=prefill_tp, decode_tp=decode_tp) as cluster:
        await assert_restores(cluster, load(first[1]))
        await cluster.client.update_weights(later[0])
        await assert_restores(cluster, load(later[1]))


async def test_16_bit_updates_are_quantized_alike_on_any_number_of_ranks(tmp_path):
    first, later = (tiny.save(tiny.random_model(seed=s, num_key_value_heads=4), tmp_path / str(s)) for s in (0, 1))
    async with local_cluster(first, decode_tp=2, quantization="int4") as cluster:
        await assert_restores(cluster, load(first, quantization="int4"))
        await cluster.client.update_weights(load_file(later / "model.safetensors"))
        await assert_restores(cluster, load(later, quantization="int4"))
        awq, _ = quantized.write(tmp_path, "awq", num_key_value_heads=4)
        for weights in (awq, load_file(awq / "model.safetensors")):
            with pytest.raises(kvrelay.InvalidRequestError, match=r"is quantized \(awq|quantized weights need"):
                await cluster.client.update_weights(weights)


async def test_an_update_in_another_format_or_with_a_nan_changes_nothing(tmp_path):
    folder, dense = quantized.write(tmp_path / "fp8", "fp8 blocks", num_key_value_heads=4)

    def spoiled(name, value):
        copy = shutil.copytree(folder, tmp_path / name)
        tiny.edit_tensors(copy, lambda tensors: tensors[f"{UP}.{name}"][1, 1:2].copy_(torch.tensor([value])))
        return copy

    bad = {
        r"is not quantized, and the one that the service started on is quantized \(fp8, blocks of 24x32\)": dense,
        r"no tensor named \*.weight_scale_inv": load_file(dense / "model.safetensors"),
        r"is quantized \(awq int4, groups of 32\)": quantized.write(tmp_path / "awq", "awq")[0],
        "up_proj.weight holds a NaN": spoiled("weight", math.nan),
        "up_proj.weight_scale_inv holds a NaN or an infinity": spoiled("weight_scale_inv", math.inf),
    }
    async with local_cluster(folder) as cluster:
        for problem, weights in bad.items():
            with pytest.raises(kvrelay.InvalidRequestError, match=problem):
                await cluster.client.update_weights(weights)
        await assert_restores(cluster, load(dense))


def test_the_memory_check_of_an_update_counts_the_quantized_size(tmp_path):
    folder, dense = quantized.write(tmp_path, "awq", intermediate_size=1024)
    whole = loaded_bytes(dense, torch.bfloat16, None)
    assert whole == 2 * sum(tensor.numel() for tensor in load_file(dense / "model.safetensors").values())
    assert 0.25 < loaded_bytes(folder, torch.bfloat16, load(folder).quantization) / whole < 0.35
    assert 0.25 < loaded_bytes(dense, torch.bfloat16, load(dense, quantization="int4").quantization) / whole < 0.35
