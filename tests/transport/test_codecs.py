import pytest
import torch

from kvrelay.cache.pages import LayerState
from kvrelay.transport.codecs import decode, encode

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
