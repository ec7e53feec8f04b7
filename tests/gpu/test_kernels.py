"""Each Triton kernel against the torch reference, on shapes that end in the middle of a tile."""

from dataclasses import replace

import pytest
import torch

from kvrelay.cache.pages import LayerState, Pages, PageStore
from kvrelay.kernels.batch import Batch, BatchTables, Rotary, Span
from kvrelay.kernels.copying import Region
from kvrelay.kernels.fixed_batch import FixedBatch
from kvrelay.kernels.interface import AttentionSpec
from tests.gpu.conftest import DEVICE, triton_kernels
from tests.support.kernels import CPU, EXACT, assert_close, moved, random_linear, random_norm, widened

STATES = [LayerState(2, 2, 8, torch.bfloat16), LayerState(3, 2, 50, torch.float32), LayerState(1, 1, 7, torch.uint8)]
FP8 = torch.float8_e4m3fn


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


@pytest.mark.parametrize("rows", [1, 3])
def test_clamped_swiglu_clamps_both_halves(kernels, rows):
    spec = random_linear(16, 60, kernels.dtype, activation="clamped_swiglu", gated=True)
    x = 32 * torch.eye(rows, 16).to(kernels.dtype)
    expected = EXACT.linear(widened(spec))(x.float())
    assert_close(kernels.linear(moved(spec, DEVICE))(x.to(DEVICE)), expected, kernels.dtype)


def test_a_norm_with_a_float32_weight_adds_its_residual(kernels):
    norm, (x, residual) = random_norm(70, torch.float32, centered=False), torch.randn(2, 3, 70).to(kernels.dtype)
    found = kernels.norm(moved(norm, DEVICE))(x.to(DEVICE), residual.to(DEVICE))
    assert found.dtype == kernels.dtype
    assert_close(found, EXACT.norm(norm)(x.float(), residual.float()), kernels.dtype)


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


def test_fp8_pages_round_every_16_bit_value_as_torch_does_and_read_back_exactly(kernels):
    patterns = torch.arange(-(1 << 15), 1 << 15).short()
    values = patterns.view(torch.float16 if kernels.dtype == torch.float16 else torch.bfloat16).to(kernels.dtype)
    attention = kernels.attention(AttentionSpec(8, 8, 256, 1.0, fp8_cache=True))
    pages = torch.zeros(1, 8, 2, 16, 256, dtype=FP8, device=DEVICE)
    attention.store(values.view(16, -1).to(DEVICE), Batch([Span([0], 0, 16)], Rotary(), DEVICE), pages)
    expected = values.float().clamp(-448, 448).to(FP8).view(16, 2, 8, 256).permute(2, 1, 0, 3)
    torch.testing.assert_close(pages[0].cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)

    # Attention to a single token returns its value, which here has every FP8 code.
    codes = torch.arange(256).byte().view(FP8)
    pages = torch.stack((torch.zeros_like(codes), codes))[None, None, :, None].repeat(1, 1, 1, 16, 1).to(DEVICE)
    attention, batch = (
        kernels.attention(AttentionSpec(1, 1, 256, 1.0, fp8_cache=True)),
        Batch([Span([0], 0, 1)], Rotary(), DEVICE),
    )
    found = attention.attend(torch.zeros(1, 768, dtype=kernels.dtype, device=DEVICE), batch, pages)
    torch.testing.assert_close(found[0].float().cpu(), codes.float(), rtol=0, atol=0, equal_nan=True)


def test_a_prefill_and_a_stream_attend_to_fp8_pages_as_the_reference_does(kernels):
    spec = AttentionSpec(4, 2, 24, 0.2, key_norm=random_norm(24, kernels.dtype, centered=False), fp8_cache=True)
    tested, exact = kernels.attention(moved(spec, DEVICE)), EXACT.attention(widened(spec))
    spans = [Span(range(5), 66, 70), Span(range(5, 10), 70, 71)]
    batch, host_batch = (Batch(spans, Rotary((1.0, 0.3)), device) for device in (DEVICE, CPU))
    qkv, expected_pages = torch.randn(5, 8 * 24).to(kernels.dtype), torch.randn(10, 2, 2, 16, 24)
    expected_pages[[4, 9], :, :, 7:] = torch.nan
    pages, expected_pages = expected_pages.to(DEVICE, FP8), expected_pages.to(FP8)
    tested.store(qkv.to(DEVICE), batch, pages)
    exact.store(qkv.float(), host_batch, expected_pages)
    # A key that is rounded to the model's dtype first may reach the next FP8 value.
    torch.testing.assert_close(pages.cpu().float(), expected_pages.float(), rtol=1 / 8, atol=2**-9, equal_nan=True)
    expected = exact.attend(qkv.float(), host_batch, pages.cpu())
    assert_close(tested.attend(qkv.to(DEVICE), batch, pages), expected, kernels.dtype)


@pytest.mark.parametrize("is_fixed", [False, True], ids=["eager, with too few counters", "padded for a graph"])
def test_single_rows_of_one_sequence_each_attend_to_the_rows_before_them(is_fixed):
    """A draft is verified this way. Its rows cross a page and a key range, and a rejected draft has left NaN."""
    spec, rotary, blocks = AttentionSpec(2, 1, 16, 0.25), Rotary((1.0, 0.3)), [3, 0, 4, 1, 2]
    tested, counters = triton_kernels(torch.float32).attention(spec), torch.zeros(64, dtype=torch.int32, device=DEVICE)
    tested = replace(tested, arrivals=counters if is_fixed else counters[:1])
    qkv, expected_pages = torch.randn(6, 4 * 16), torch.randn(6, 1, 2, 16, 16)
    expected_pages[2] = expected_pages[1, :, :, 14:] = torch.nan
    pages, whole = expected_pages.to(DEVICE, copy=True), Batch([Span(blocks, 62, 66)], rotary, CPU)
    EXACT.attention(spec).store(qkv[:4], whole, expected_pages)
    expected = EXACT.attention(spec).attend(qkv[:4], whole, expected_pages)

    spans = [Span(blocks, position, position + 1) for position in range(62, 66)]
    batch = Batch(spans, rotary, DEVICE)
    if is_fixed:
        batch = FixedBatch(6, 6, 0, rotary, torch.empty(1024, dtype=torch.int32, device=DEVICE), scratch_block=5)
        assert batch.refill(BatchTables(spans))
        batch.compute_rope()
    else:
        counters[1:] = 7  # The kernel would never merge a row that it counted here.
    before, qkv = counters.clone(), qkv[: batch.rows].to(DEVICE)
    tested.store(qkv, batch, pages)
    assert_close(tested.attend(qkv, batch, pages)[:4], expected, torch.float32)
    assert torch.equal(counters, before)


@pytest.mark.parametrize("head_dim", [16, 6], ids=["words", "bytes"])
def test_fp8_pages_are_packed_unpacked_and_copied_between_pools(head_dim):
    states, copier = [LayerState(2, 2, head_dim, FP8)] * 2, triton_kernels(torch.float32).copier
    source, unpacked, copied = (PageStore(states, 2, DEVICE, copier=copier) for _ in range(3))
    regions = [Region(layer.view(torch.uint8).random_(1, 256).data_ptr(), layer.nbytes) for layer in source.layers]
    torch.get_device_module(DEVICE).synchronize()
    packed = torch.zeros(source.bytes_of(range(2), 19), dtype=torch.uint8)
    source.read(Pages(range(2), [0, 1], 19), packed)
    unpacked.write(Pages(range(2), [1, 0], 19), packed)
    copied.copy_from_pool(regions, [0, 1], [1, 0])
    expected, partly, wholly = (torch.stack(store.layers).view(torch.uint8) for store in (source, unpacked, copied))
    assert torch.equal(wholly.flip(1), expected)
    expected[:, 1, :, :, 3:] = 0
    assert torch.equal(partly.flip(1), expected)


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


def test_the_copier_takes_a_layer_of_no_width_and_layers_that_are_not_aligned_to_words():
    copier = triton_kernels(torch.float32).copier
    copier([])
    copier([torch.empty(2, 1, 2, 16, 0, device=DEVICE)]).write_block(1, torch.empty(0, dtype=torch.uint8).numpy())
    memory, content = torch.zeros(400, dtype=torch.uint8, device=DEVICE), torch.randint(1, 256, (384,)).byte()
    copier([memory[3:131].view(1, 1, 1, 16, 8), memory[131:387].view(1, 1, 1, 16, 16)]).write_block(0, content.numpy())
    assert torch.equal(memory.cpu(), torch.nn.functional.pad(content, (3, 13)))


@pytest.mark.parametrize(("blocks", "tokens"), [([8], 16), ([-1], 16), ([0], 17)])
def test_a_block_outside_the_pool_never_reaches_the_kernel(blocks, tokens):
    store = PageStore(STATES, 8, DEVICE, copier=triton_kernels(torch.float32).copier)
    with pytest.raises(ValueError, match="are not"):
        store.write(Pages(range(3), blocks, tokens), torch.zeros(1 << 16, dtype=torch.uint8))
