"""Quantizing on load, and the sharding of quantized weights."""

import hashlib
from itertools import pairwise

import pytest
import torch

from kvrelay.kernels.batch import Span
from kvrelay.models import serialization
from kvrelay.models.options import ModelOptions
from kvrelay.models.quantization import rounding
from kvrelay.models.quantization.layout import arrange, take_inputs
from kvrelay.models.quantization.rounding import quantize
from kvrelay.models.quantization.spec import on_load
from tests.support import families, tiny
from tests.support.engines import load
from tests.support.quantized import logits_of


def scheme_for(kind):
    return on_load(kind).schemes[0]


def portable_weight(outputs, inputs):
    """Return a bell-shaped weight from integers, since torch's random floats may vary with the processor."""
    steps = torch.arange(outputs * inputs).view(outputs, inputs)
    return (sum(steps * steps * prime % 1009 - 504 for prime in (3, 211, 797)) / 8192).bfloat16()


def digest(weight):
    tensors = [tensor for tensor in (weight.values, weight.scales, weight.zeros) if tensor is not None]
    return hashlib.sha256(b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("kind", "expected"), [("int8", "991d1fd586cf38e3"), ("int4", "1b017bebac6185ec"), ("fp8", "6307aefc7c4a750f")]
)
def test_a_recipe_gives_the_same_bits_on_every_machine_however_the_work_is_split(
    monkeypatch, use_threads, kind, expected
):
    """If this fails after a change to the rounding, raise `RECIPE_VERSION`."""
    weight, sizes = portable_weight(70, 201), 1 + portable_weight(1, 201)[0]
    for threads, slab, chunk in ((1, 1 << 22, 1 << 17), (3, 5000, 700), (2, 1, 1)):
        use_threads(threads)
        monkeypatch.setattr(rounding, "SLAB_VALUES", slab)
        monkeypatch.setattr(rounding, "CHUNK_VALUES", chunk)
        assert digest(quantize(weight, scheme_for(kind), sizes)) == expected
        assert digest(quantize(weight.T.contiguous().T.float(), scheme_for(kind), sizes)) == expected


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("int4", 0.1), ("fp8", 0.03)])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e5])
def test_weights_of_any_size_and_sign_are_kept_closely_and_zeros_exactly(kind, error, size):
    weight = portable_weight(40, 200).float() * size
    weight[0], weight[1, :64], weight[2], weight[3] = 0, 0, weight[2].abs(), -weight[3].abs()
    restored = quantize(weight, scheme_for(kind)).dequantized(torch.float32)
    assert not restored[weight == 0].any()
    assert ((restored - weight).norm(dim=1) <= error * weight.norm(dim=1)).all()


def test_int4_favours_the_inputs_that_a_norm_makes_large():
    weight, sizes = portable_weight(200, 128).float(), torch.ones(128).index_fill(0, torch.arange(0, 128, 16), 20)
    plain, weighted = (
        quantize(weight, scheme_for("int4"), given).dequantized(torch.float32) for given in (None, sizes)
    )
    assert ((weighted - weight) * sizes).norm() < 0.9 * ((plain - weight) * sizes).norm()


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(("group", "shuffled"), [(64, False), (64, True), (48, False), (200, False)])
def test_shards_that_cut_groups_keep_every_weight(kind, group, shuffled):
    groups = (torch.randperm(200) if shuffled else torch.arange(200)) // group
    values, scales = torch.randint(16, (5, 200), dtype=torch.int8), torch.randn(5, int(groups.max()) + 1)
    zeros = None if kind == "fp8" else torch.randint(16, scales.shape, dtype=torch.int8)
    expected = (values - (0 if zeros is None else zeros[:, groups])) * scales[:, groups]
    values = values.to(torch.float8_e4m3fn) if kind == "fp8" else values
    weight = arrange(kind, values, scales, zeros, groups, torch.arange(200))
    for start, stop in [*pairwise((0, 67, 133, 200)), (32, 160), (0, 200), (199, 200)]:
        shard = take_inputs(weight, slice(start, stop))
        assert shard.scales.shape[1] == 1 or shard.group % 32 == 0
        assert torch.equal(shard.dequantized(torch.float32), expected[:, start:stop])
    assert (take_inputs(weight, slice(32, 160)).input_order is None) == (group != 48 and not shuffled)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_neox", "deepseek_v3"])
def test_each_family_stays_near_its_16_bit_logits_and_each_kind_has_its_own_cache_keys(tmp_path, family):
    name, changes = families.FAMILIES.get(family, (family, {}))
    folder = tiny.save(tiny.random_model(name, **changes), tmp_path)
    models = [load(folder, quantization=kind) for kind in (None, "int8", "fp8", "int4")]
    exact, *others = map(logits_of, models)
    int8, fp8, int4 = (float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).median()) for logits in others)
    assert 0 < int8 < 0.06 and int8 < fp8 < int4 < 0.7
    assert len({model.fingerprint for model in models}) == 4


def test_a_tied_embedding_reads_the_quantized_head(tmp_path):
    model = tiny.random_model(tie_word_embeddings=True)
    decoder = load(tiny.save(model, tmp_path), quantization="int4")
    head = quantize(model.lm_head.weight.detach(), scheme_for("int8")).dequantized(torch.float32)
    torch.testing.assert_close(decoder.embed([5, 300], decoder.batch([Span((), 0, 2)])), head[[5, 300]])


def test_a_new_recipe_has_new_cache_keys(tiny_folder, monkeypatch):
    spec, options = load(tiny_folder).spec, ModelOptions(quantization="int4")
    before = serialization.tuned_config_hash(spec, options)
    monkeypatch.setattr(serialization, "RECIPE_VERSION", serialization.RECIPE_VERSION + 1)
    assert serialization.tuned_config_hash(spec, options) != before
