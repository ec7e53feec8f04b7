"""Each compiled kernel set against the torch reference, on shapes that end in the middle of a vector."""

import itertools
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from textwrap import dedent

import pytest
import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec, LinearSpec
from kvrelay.kernels.select import select_kernels, vector_sets
from tests.support.kernels import COMPILED, CPU, EXACT, assert_close, random_linear, random_norm, widened

THREADS = {"bfloat16": (1, 3), "float32": (3,), "float16": (1,)}
CASES = [(name, dtype, threads) for name, dtype in COMPILED for threads in THREADS[dtype]]


@pytest.fixture(params=CASES, ids=str)
def kernels(request, use_threads):
    torch.manual_seed(0)
    name, dtype, threads = request.param
    use_threads(threads)
    return select_kernels("cpu", dtype, name)


@pytest.mark.skipif(
    not (sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++")), reason="not built here"
)
def test_the_extension_is_built_wherever_it_can_be():
    from kvrelay.kernels import _vector

    assert _vector.supported() >= 0


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 33), (64, 32), (577, 100), (4100, 17)])
def test_products_of_any_shape(kernels, inputs, outputs):
    spec = random_linear(inputs, outputs, kernels.dtype)
    for rows in (*range(1, 14), 25, 205):
        x = torch.randn(rows, inputs).to(kernels.dtype)
        assert_close(kernels.linear(spec)(x), EXACT.linear(widened(spec))(x.float()), kernels.dtype)


def test_a_row_of_a_product_has_the_same_bits_in_any_batch(kernels):
    dtype = kernels.dtype
    layer = kernels.linear(random_linear(1100, 330, dtype, norm=random_norm(1100, dtype, False), float_output=True))
    x = torch.randn(300, 1100).to(dtype)
    together = layer(x)
    for rows in (0, 1, 2, 3, 4, 5, 12, 16, 17, 33):
        assert torch.equal(layer(x[7 : 7 + rows]), together[7 : 7 + rows])


@pytest.mark.parametrize("activation", ["none", "silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize(("gated", "centered"), [(False, True), (True, False)])
def test_fused_norm_bias_activation_gate_and_residual(kernels, activation, gated, centered):
    dtype = kernels.dtype
    spec = random_linear(70, 90, dtype, activation=activation, gated=gated)
    spec = replace(spec, bias=torch.randn(90).to(dtype), norm=random_norm(70, dtype, centered))
    x, residual = (torch.randn(15, 70) + 3).to(dtype), torch.randn(15, 45 if gated else 90).to(dtype)
    expected = EXACT.linear(widened(spec))(x.float(), residual.float())
    assert_close(kernels.linear(spec)(x, residual), expected, dtype)


def test_clamped_swiglu_on_both_sides_of_its_limits(kernels):
    spec = LinearSpec(torch.eye(38, dtype=kernels.dtype), activation="clamped_swiglu", gated=True)
    x = (torch.randn(40, 38) * 8).to(kernels.dtype)
    x[0], x[1] = 3e4, -3e4
    assert_close(kernels.linear(spec)(x), EXACT.linear(widened(spec))(x.float()), kernels.dtype)
    assert kernels.linear(spec)(x * torch.nan).isnan().all()
    with pytest.raises(ValueError, match="needs a gated layer"):
        kernels.linear(replace(spec, gated=False))


@pytest.mark.parametrize(("width", "centered"), [(1, False), (64, True), (101, False)])
def test_a_norm_with_and_without_a_residual(kernels, width, centered):
    dtype = kernels.dtype
    norm = random_norm(width, dtype if centered else torch.float32, centered)
    x, residual = (torch.randn(7, width) + 3).to(dtype), torch.randn(7, width).to(dtype)
    layer, exact = kernels.norm(norm), EXACT.norm(widened(norm))
    assert_close(layer(x), exact(x.float()), dtype)
    assert_close(layer(x, residual), exact(x.float(), residual.float()), dtype)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_far_from_zero(kernels, activation):
    spec = LinearSpec(torch.ones(1, 1, dtype=kernels.dtype), activation=activation)
    x = torch.tensor([-1e9, -3e4, -200, -88, -9, 0, 9, 88, 200, 3e4, 1e9])[:, None]
    x = x.clamp(torch.finfo(kernels.dtype).min, torch.finfo(kernels.dtype).max).to(kernels.dtype)
    assert_close(kernels.linear(spec)(x), EXACT.linear(widened(spec))(x.float()), kernels.dtype)


def test_a_layer_returns_its_weight_rows_and_its_last_outputs(kernels):
    spec = random_linear(33, 100, kernels.dtype, bias=torch.randn(100).to(kernels.dtype), float_output=True)
    layer, x, rows = kernels.linear(spec), torch.randn(3, 33).to(kernels.dtype), torch.tensor([99, 0, 37])
    assert layer(x).dtype == torch.float32
    assert torch.equal(layer.weight_rows(rows), spec.weight[rows])
    assert torch.equal(layer.last_outputs(30)(x)[:, -30:], layer(x)[:, -30:])
    assert layer.last_outputs(30)(x).shape[1] < 70


def awkward_weights(kind):
    weights = torch.randn(70, 203) * 0.02
    if kind == "every bit pattern":
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(256, 256)
    if kind == "outliers and zeros":
        return (weights * torch.tensor([0, 1e-9, 1e9, *[1] * 400])[torch.randint(403, weights.shape)]).bfloat16()
    return (weights * {"plain": 1, "huge": 1e38, "tiny": 1e-37}[kind]).bfloat16()


@pytest.mark.parametrize("name", vector_sets())
@pytest.mark.parametrize("kind", ["plain", "huge", "tiny", "outliers and zeros", "every bit pattern"])
def test_squeezed_weights_lose_no_bit(name, kind):
    weights = awkward_weights(kind)
    layer = select_kernels("cpu", "bfloat16", name).linear(LinearSpec(weights))
    assert torch.equal(layer.weight_rows(torch.arange(len(weights))).view(torch.int16), weights.view(torch.int16))


@pytest.mark.parametrize("name", vector_sets())
@pytest.mark.parametrize("rows", [1, 5, 203])
def test_a_product_sees_each_squeezed_weight_exactly(name, rows):
    weights = awkward_weights("outliers and zeros")
    layer = select_kernels("cpu", "bfloat16", name).linear(LinearSpec(weights))
    assert torch.equal(torch.cat([layer(x) for x in torch.eye(203).bfloat16().split(rows)]), weights.T)


@pytest.mark.parametrize("name", vector_sets())
def test_bell_shaped_weights_take_about_three_quarters_of_their_bytes(name):
    weights = torch.randn(256, 2048).bfloat16()
    assert select_kernels("cpu", "bfloat16", name).linear(LinearSpec(weights)).weights.nbytes < 0.77 * weights.nbytes


@pytest.mark.parametrize("name", vector_sets())
def test_float16_weights_take_half_of_float32s_bytes(name):
    weights = torch.randn(256, 2048).half().float()
    assert select_kernels("cpu", "float32", name).linear(LinearSpec(weights)).weights.nbytes < 0.51 * weights.nbytes


@pytest.mark.parametrize("name", vector_sets())
@pytest.mark.parametrize("rows", [1, 5, 256])
def test_float32_panels_lose_no_bit_whether_or_not_float16_holds_them(name, rows):
    every_float16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(256, 256)
    weights = every_float16.float().nan_to_num(0, 0, 0)
    weights[40, 255], weights[80, 0], weights[130, 7] = 1 + 2**-11, 65536, 2**-25
    layer = select_kernels("cpu", "float32", name).linear(LinearSpec(weights))
    assert torch.equal(layer.weight_rows(torch.arange(256)).view(torch.int32), weights.view(torch.int32))
    assert torch.equal(torch.cat([layer(x) for x in torch.eye(256).split(rows)]), weights.T)


@pytest.mark.parametrize("row", [-1, 8])
def test_a_row_outside_a_layer_never_reaches_the_compiled_code(kernels, row):
    with pytest.raises(IndexError, match="not all among"):
        kernels.linear(random_linear(8, 8, kernels.dtype)).weight_rows(torch.tensor([row]))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "window", "normed"),
    [(9, 3, 64, 32, None, False), (2, 2, 128, 64, 150, True), (14, 1, 80, 10, 5, False), (3, 3, 6, 0, None, True)],
)
def test_paged_attention_equals_the_reference(kernels, heads, kv_heads, head_dim, pairs, window, normed):
    dtype = kernels.dtype
    norms = [random_norm(head_dim, dtype, centered=False) if normed else None for _ in "qk"]
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *norms)
    vector, exact = kernels.attention(spec), EXACT.attention(widened(spec))
    rotary = Rotary(tuple(0.7**pair for pair in range(pairs)), scale=1.1)
    blocks = torch.randperm(60).view(3, 20).tolist()
    # Slots that were never written must not reach a result, whatever is in them.
    pages = torch.full((60, kv_heads, 2, 16, head_dim), torch.nan, dtype=dtype)
    for cuts in [((0, 290), (0, 1), (0, 127)), ((290, 291), (1, 40), (127, 128)), ((291, 300), (40, 41), (128, 129))]:
        batch = Batch([Span(own, *cut) for own, cut in zip(blocks, cuts, strict=True)], rotary, CPU)
        qkv = torch.randn(batch.rows, (heads + 2 * kv_heads) * head_dim).to(dtype)
        expected_pages = pages.float().clone()
        exact.store(qkv.float(), batch, expected_pages)
        vector.store(qkv, batch, pages)
        assert torch.equal(pages.isnan(), expected_pages.isnan())
        assert_close(pages.nan_to_num(), expected_pages.nan_to_num(), dtype)
        assert_close(vector.attend(qkv, batch, pages), exact.attend(qkv.float(), batch, pages.float()), dtype)


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 64), (2, 128), (3, 64), (4, 128)])
def test_decoding_a_token_gives_the_bits_of_prefilling_it(kernels, heads, head_dim):
    attention, blocks = kernels.attention(AttentionSpec(heads, 1, head_dim, 0.1)), range(9)
    pages = torch.randn(9, 1, 2, 16, head_dim).to(kernels.dtype)
    qkv = torch.randn(140, (heads + 2) * head_dim).to(kernels.dtype)
    prefilled = attention.attend(qkv, Batch([Span(blocks, 0, 140)], Rotary(), CPU), pages)
    for at in (0, 1, 16, 70, 127, 128, 139):
        decoded = attention.attend(qkv[at : at + 1], Batch([Span(blocks, at, at + 1)], Rotary(), CPU), pages)
        assert torch.equal(decoded[0], prefilled[at])


@pytest.mark.parametrize("window", [None, 200])
def test_decoding_on_a_shared_prefix_is_bit_identical_to_decoding_alone(kernels, window):
    attention, pages = kernels.attention(AttentionSpec(6, 2, 64, 0.125, window)), torch.randn(400, 2, 2, 16, 64)
    pages, own = pages.to(kernels.dtype), iter(range(100, 400))
    document, other = list(range(40)), [*range(9), *range(50, 81)]
    prefixes = [
        document,
        other[:30],
        document[:8],
        [],
        document,
        document[:33],
        other,
        document[:7],
        document,
        document[:16],
    ] * 2
    ends = [16 * len(prefix) + beyond for prefix, beyond in zip(prefixes, itertools.cycle([1, 150, 17]), strict=False)]
    spans = [Span([*p, *itertools.islice(own, 10)], end - 1, end) for p, end in zip(prefixes, ends, strict=True)]
    qkv = torch.randn(len(spans), 10 * 64).to(kernels.dtype)
    alone = [attention.attend(qkv[i : i + 1], Batch([span], Rotary(), CPU), pages) for i, span in enumerate(spans)]
    assert torch.equal(attention.attend(qkv, Batch(spans, Rotary(), CPU), pages), torch.cat(alone))


def test_a_tensor_of_the_wrong_kind_never_reaches_the_compiled_code(kernels):
    layer = kernels.linear(random_linear(8, 8, kernels.dtype))
    good = torch.zeros(8, 8, dtype=kernels.dtype)
    for bad in (good.T, good[:, :4].contiguous(), good.double(), good.to("meta")):
        with pytest.raises(ValueError, match="expected a contiguous"):
            layer(bad)


def in_a_child(code, **environment):
    setup = "import torch; from kvrelay.kernels.select import select_kernels; from tests.support.kernels import *\n"
    command = [sys.executable, "-c", setup + dedent(code)]
    child = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    return child.stdout.split()


@pytest.mark.skipif(not vector_sets(), reason="needs the compiled kernels")
def test_running_out_of_memory_among_the_threads_is_an_error_that_they_survive():
    code = """
        import psutil, resource
        torch.set_num_threads(3)
        kernels, x = select_kernels("cpu", "float32"), torch.ones(1, 1 << 20)
        layer = kernels.linear(random_linear(1 << 20, 1, torch.float32))
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (10 << 20), limits[1]))
        try:
            layer(x)
        except MemoryError:
            print("refused")
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(layer(x).numel())
    """
    # The team and each of its threads take 4 MiB, so the limit is first reached inside the parallel region.
    # A thread with a malloc arena of its own would escape the limit, because an arena reserves 64 MiB in advance.
    assert in_a_child(code, MALLOC_ARENA_MAX="1") == ["refused", "1"]


@pytest.mark.skipif(not vector_sets(), reason="needs the compiled kernels")
def test_fewer_threads_than_were_asked_for_give_the_same_bits():
    code = """
        spec, x = random_linear(577, 100, torch.float32), torch.randn(60, 577)
        layer = select_kernels("cpu", "float32").linear(spec)
        expected = layer(x), layer(x[:1])
        torch.set_num_threads(5)
        print(*map(torch.equal, expected, (layer(x), layer(x[:1]))))
    """
    assert in_a_child(code, OMP_THREAD_LIMIT="2") == ["True", "True"]


def test_rope_that_is_wider_than_the_head_never_reaches_the_compiled_code(kernels):
    attention = kernels.attention(AttentionSpec(1, 1, 64, 1.0))
    qkv, pages = torch.zeros(1, 3 * 64, dtype=kernels.dtype), torch.zeros(1, 1, 2, 16, 64, dtype=kernels.dtype)
    for call in (attention.store, attention.attend):
        with pytest.raises(ValueError, match="cannot rotate 1600 values in a head of 64"):
            call(qkv, Batch([Span([0], 0, 1)], Rotary((1.0,) * 800), CPU), pages)


def test_an_odd_head_size_is_sent_to_the_reference(kernels):
    with pytest.raises(SetupError, match="--kernels reference"):
        kernels.attention(AttentionSpec(1, 1, 7, 1.0))
