"""Each Triton kernel against the torch reference, on shapes that end in the middle of a tile."""

from dataclasses import replace

import pytest
import torch

from kvrelay.cache.pages import LayerState, Pages, PageStore
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.copying import Region
from kvrelay.kernels.interface import AttentionSpec
from tests.gpu.conftest import DEVICE, triton_kernels
from tests.support.kernels import CPU, EXACT, assert_close, moved, random_linear, random_norm, widened

STATES = [LayerState(2, 2, 8, torch.bfloat16), LayerState(3, 2, 50, torch.float32), LayerState(1, 1, 7, torch.uint8)]


@pytest.mark.parametrize("activation", ["none", "silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize(("gated", "centered"), [(False, True), (True, False), (False, False)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 70, 2100), (1, 2100, 18)])
def test_norm_bias_activation_gate_and_residual(kernels, activation, gated, centered, rows, inputs, outputs):
    dtype, norm = kernels.dtype, random_norm(inputs, kernels.dtype, centered)
    spec = random_linear(inputs, outputs, dtype, activation=activation, gated=gated, norm=norm)
    spec = replace(spec, bias=torch.randn(outputs).to(dtype) if gated or centered else None)
    x, residual = (torch.randn(rows, inputs) + 1).to(dtype), torch.randn(rows, outputs // (2 if gated else 1)).to(dtype)
    expected = EXACT.linear(widened(spec))(x.float(), residual.float())
    assert_close(kernels.linear(moved(spec, DEVICE))(x.to(DEVICE), residual.to(DEVICE)) / 2, expected / 2, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "window", "normed"),
    [
        (9, 3, 64, 32, None, False),
        (2, 2, 128, 64, 150, True),
        (18, 1, 80, 10, 5, False),
        (9, 9, 6, 0, None, True),
    ],
)
def test_paged_attention_equals_the_reference(kernels, heads, kv_heads, head_dim, pairs, window, normed):
    dtype = kernels.dtype
    norms = [random_norm(head_dim, dtype, centered=False) if normed else None for _ in "qk"]
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *norms)
    tested, exact = kernels.attention(moved(spec, DEVICE)), EXACT.attention(widened(spec))
    rotary = Rotary(tuple(0.7**pair for pair in range(pairs)), scale=1.1)
    blocks = torch.randperm(60).view(3, 20).tolist()
    # The first sequence has a long context. Slots that were never written must not reach a result.
    pages = torch.full((60, kv_heads, 2, 16, head_dim), torch.nan, dtype=dtype)
    pages[blocks[0][:15]] = torch.randn(15, *pages.shape[1:]).to(dtype)
    pages = pages.to(DEVICE)
    for cuts in [((240, 290), (0, 1), (0, 15)), ((290, 291),), ((291, 292), (1, 3), (15, 16))]:
        spans = [Span(own, *cut) for own, cut in zip(blocks, cuts, strict=False)]
        batch, host_batch = Batch(spans, rotary, DEVICE), Batch(spans, rotary, CPU)
        qkv = torch.randn(batch.rows, (heads + 2 * kv_heads) * head_dim).to(dtype)
        expected_pages = pages.to(CPU, torch.float32, copy=True)
        exact.store(qkv.float(), host_batch, expected_pages)
        tested.store(qkv.to(DEVICE), batch, pages)
        assert torch.equal(pages.isnan().cpu(), expected_pages.isnan())
        assert_close(pages.nan_to_num(), expected_pages.nan_to_num(), dtype)
        expected = exact.attend(qkv.float(), host_batch, pages.float().cpu())
        assert_close(tested.attend(qkv.to(DEVICE), batch, pages), expected, dtype)


@pytest.mark.parametrize("tokens", [1, 16, 37])
@pytest.mark.parametrize("layers", [range(3), range(1, 2)], ids=str)
@pytest.mark.parametrize("states", [STATES, [*STATES[:2], STATES[0]]], ids=["bytes", "words"])
def test_the_device_copier_packs_like_the_hosts_and_writes_only_the_target_blocks(tokens, layers, states):
    copier = triton_kernels(torch.float32).copier
    host, device = PageStore(states, 8, CPU), PageStore(states, 8, DEVICE, copier=copier)
    source, target, size = (
        Pages(layers, [5, 0, 3], tokens),
        Pages(layers, [2, 7, 1], tokens),
        host.bytes_of(layers, tokens),
    )
    for here, there in zip(host.layers, device.layers, strict=True):
        there.copy_(here.random_(1, 200))
    packed = [torch.zeros(size + 9, dtype=torch.uint8) for _ in range(2)]
    for store, buffer in zip((host, device), packed, strict=True):
        store.read(source, buffer)
    assert torch.equal(*packed)
    host.write(target, packed[0])
    device.write(target, packed[1])
    assert all(torch.equal(here, there.cpu()) for here, there in zip(host.layers, device.layers, strict=True))


@pytest.mark.parametrize("states", [STATES, [*STATES[:2], STATES[0]]], ids=["bytes", "words"])
def test_blocks_are_copied_from_a_larger_pool_and_no_others_are_written(states):
    source, target = (PageStore(states, size, DEVICE, copier=triton_kernels(torch.float32).copier) for size in (8, 4))
    regions = [Region(layer.random_(1, 200).data_ptr(), layer.nbytes) for layer in source.layers]
    torch.get_device_module(DEVICE).synchronize()
    target.copy_from_pool(regions, [7, 0], [1, 3])
    for here, there in zip(target.layers, source.layers, strict=True):
        assert torch.equal(here[[1, 3]], there[[7, 0]]) and not here[[0, 2]].any()


@pytest.mark.parametrize(("blocks", "tokens"), [([8], 16), ([-1], 16), ([0], 17)])
def test_a_block_outside_the_pool_never_reaches_the_kernel(blocks, tokens):
    store = PageStore(STATES, 8, DEVICE, copier=triton_kernels(torch.float32).copier)
    with pytest.raises(ValueError, match="are not"):
        store.write(Pages(range(3), blocks, tokens), torch.zeros(1 << 16, dtype=torch.uint8))
