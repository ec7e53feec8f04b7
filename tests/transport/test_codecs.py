import pytest
import torch

from kvrelay.cache.pages import LayerState
from kvrelay.errors import LinkError
from kvrelay.transport.codecs import decode, encode
from kvrelay.transport.progressive import add_residual

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def round_trip(encoding, values):
    states, plain = [LayerState(1, 1, values.shape[1], values.dtype)], values.flatten().view(torch.uint8)
    wire = encode(encoding, plain, states)
    return decode(encoding, wire, states, len(plain)), len(wire) / len(plain)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lossless_keeps_every_bit_of_anything(dtype):
    noise = torch.randint(256, (300, 64 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    for values in (noise, torch.zeros(1, 2, dtype=dtype), torch.randn(300, 64).to(dtype)):
        restored, ratio = round_trip("lossless", values)
        assert torch.equal(restored, values.flatten().view(torch.uint8))
    assert ratio < 0.9


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("encoding", "error"), [("int8", 0.01), ("fp8", 0.04)])
def test_an_outlier_affects_only_its_own_group(dtype, encoding, error):
    torch.manual_seed(0)
    values = torch.randn(50, 192).to(dtype)
    values[:, 0], values[7] = 20_000, 0
    restored, ratio = round_trip(encoding, values)
    wrong = restored.view(dtype).view_as(values).float() - values.float()
    assert wrong[:, 64:].square().mean().sqrt() < error and wrong[:, 0].abs().max() < 20_000 * error
    assert ratio == pytest.approx((1 + 2 / 64) / dtype.itemsize)


def progressive_parts(values, states):
    plain = values.flatten().view(torch.uint8)
    coarse, residual = encode("coarse", plain, states), encode("residual", plain, states)
    return plain, coarse, residual, decode("coarse", coarse, states, len(plain))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shapes", [[(2, 64)], [(1, 40)], [(2, 32), (1, 16)]], ids=["pairs", "latent", "unlike"])
def test_a_residual_restores_every_bit_of_anything(dtype, shapes):
    states, info = [LayerState(1, parts, width, dtype) for parts, width in shapes], torch.finfo(dtype)
    count = 5 * 2**16
    special = torch.tensor([0.0, -0.0, info.tiny / 4, -info.tiny, info.max, info.min, torch.inf, -torch.inf, torch.nan])
    among_ordinary = torch.randn(count).index_copy(0, torch.arange(len(special)) * 999, special).to(dtype)
    every_16_bits = torch.arange(count * dtype.itemsize // 2).to(torch.int16).view(dtype)
    noise = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    for values in (among_ordinary, every_16_bits, noise, torch.zeros(count, dtype=dtype)):
        plain, _, residual, approximate = progressive_parts(values, states)
        assert approximate.view(dtype).isfinite().all()
        assert torch.equal(add_residual(residual, states, approximate), plain)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_coarse_form_is_small_and_close_and_the_residual_repeats_little_of_it(dtype):
    torch.manual_seed(0)
    pages, states = torch.randn(60, 2, 16, 64), [LayerState(3, 2, 64, dtype)]
    pages[:, 0, :, :4] += 50  # Real keys have channels like these.
    pages[:, 1, 0] /= 100  # An attention sink has values like these.
    plain, coarse, residual, approximate = progressive_parts(pages.to(dtype), states)
    error = approximate.view(dtype).view_as(pages).float() - pages.to(dtype).float()
    assert error.square().mean().sqrt() < 0.03 and error[:, 1, 0].abs().max() < 0.001
    assert 8 * len(coarse) / pages.numel() < 6.2
    assert len(coarse) + len(residual) < 1.15 * len(encode("lossless", plain, states))


def test_a_residual_is_refused_if_it_is_damaged_or_belongs_to_other_blocks():
    states = [LayerState(1, 2, 64, torch.bfloat16)]
    _, _, residual, approximate = progressive_parts(torch.randn(4096).bfloat16(), states)
    for wire, coarse in [(residual[:-9], approximate), (residual, approximate[:4096]), (residual, approximate.flip(0))]:
        with pytest.raises(LinkError, match="residual"):
            add_residual(wire, states, coarse)
