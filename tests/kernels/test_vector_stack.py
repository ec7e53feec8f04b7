"""The native stack of layers gives the bits of separate calls, whatever its layers are made of."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from kvrelay.bench.gpu.random_layers import random_delta, random_latent, random_slots, random_update
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import LayerParts
from tests.support.attention import random_attention
from tests.support.experts import random_expert, random_moe
from tests.support.kernels import CPU, EXACT, random_linear, random_norm

HIDDEN, BLOCKS = 70, 8


def mixed_layers(kernels):
    """Return a layer of each kind, their pages or slots, and the (inputs, outputs) of each LoRA site."""
    dtype, shapes, sites = kernels.dtype, [], count()

    def linear(inputs, outputs, **fields):
        shapes.append((inputs, outputs))
        return kernels.linear(random_linear(inputs, outputs, dtype, site=next(sites), **fields))

    def norm():
        return random_norm(HIDDEN, dtype, centered=False)

    def layer(mixer, qkv_width, heads_width, has_experts, has_norms, windowed=False):
        qkv, out = linear(HIDDEN, qkv_width, norm=norm()), linear(heads_width, HIDDEN)
        if has_experts:
            mlp = kernels.moe(replace(random_moe(dtype, HIDDEN), shared=random_expert(HIDDEN, 20, dtype)))
        else:
            mlp = (linear(HIDDEN, 180, norm=norm(), activation="gelu_tanh", gated=True), linear(90, HIDDEN))
        norms = (kernels.norm(norm()), kernels.norm(norm())) if has_norms else (None, None)
        return LayerParts(mixer, qkv, out, mlp, *norms, windowed)

    delta = random_delta(1, 2, 8, 12)
    layers = [
        layer(kernels.attention(random_attention(2, 1, 16, window=5, gated=False)), 64, 32, False, True, windowed=True),
        layer(kernels.gated_delta(delta), 68, 24, True, False),
        layer(kernels.attention(random_attention(2, 1, 16)), 96, 32, True, True),
        layer(kernels.latent_attention(random_latent(2, 8, 4, 20, 10, dtype)), 48, 20, False, False),
    ]
    pages = torch.randn(BLOCKS, 1, 2, 16, 16).to(dtype)
    return layers, [pages, random_slots(delta, 3), pages.clone(), torch.randn(BLOCKS, 1, 1, 16, 24).to(dtype)], shapes


def run_separately(layer, x, batch, pages, parallel_residual):
    def add_branch(branch, norm, residual):
        return norm(branch(None), residual) if norm else branch(residual)

    def mlp(x, residual):
        if not isinstance(layer.mlp, tuple):
            return layer.mlp(x, residual)
        up, down = layer.mlp
        return down(up(x, None, batch.adapters), residual, batch.adapters)

    qkv, own_batch = layer.qkv(x, None, batch.adapters), batch.windowed if layer.windowed else batch
    if callable(layer.attention):
        heads = layer.attention(qkv, own_batch, pages)
    else:
        layer.attention.store(qkv, own_batch, pages)
        heads = layer.attention.attend(qkv, own_batch, pages)
    attended = add_branch(lambda residual: layer.out(heads, residual, batch.adapters), layer.out_norm, x)
    return add_branch(lambda residual: mlp(x if parallel_residual else attended, residual), layer.mlp_norm, attended)


@pytest.mark.parametrize(("chunk_tokens", "parallel_residual"), [(1, False), (40, False), (3, True)])
def test_a_stack_gives_the_bits_of_separate_calls(kernels, chunk_tokens, parallel_residual):
    layers, caches, shapes = mixed_layers(kernels)
    adapters = {
        name: kernels.adapter(
            {site: (random_update(*shape, 4, 0, kernels.dtype),) for site, shape in enumerate(shapes)}
        )
        for name in "ab"
    }
    spans = [
        Span([0, 1], 20, 21, slot=2, window_blocks=[7, 6], adapter="a"),
        Span([2], 3, 4, slot=0, window_blocks=[0]),
        Span([3, 4, 5], 0, chunk_tokens, slot=1, window_blocks=[1, 2, 3], adapter="b"),
    ]
    batch = Batch(spans, Rotary((1.0, 0.3)), CPU, Rotary((0.5, 0.1)), adapters)
    x = torch.randn(batch.rows, HIDDEN).to(kernels.dtype)
    expected, expected_caches = x, [cache.clone() for cache in caches]
    for layer, cache in zip(layers, expected_caches, strict=True):
        expected = run_separately(layer, expected, batch, cache, parallel_residual)

    stack = kernels.stack(layers, parallel_residual)
    assert torch.equal(stack(stack(x, batch, caches, range(1)), batch, caches, range(1, 4)), expected)
    assert all(map(torch.equal, caches, expected_caches))


def test_there_is_no_stack_if_any_part_runs_in_python(kernels):
    layer, foreign = mixed_layers(kernels)[0][0], EXACT.norm(random_norm(HIDDEN, torch.float32, centered=False))
    for part in ("attention", "qkv", "out", "mlp", "out_norm", "mlp_norm"):
        assert kernels.stack([layer, layer._replace(**{part: foreign})], False) is None
