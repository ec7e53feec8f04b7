from dataclasses import replace

import pytest
import torch

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import LayerState, Pages, PageStore

STATES = [LayerState(2, 2, 8, torch.bfloat16), LayerState(3, 2, 4, torch.bfloat16), LayerState(1, 1, 6, torch.bfloat16)]


def by_token(store, layer, blocks):
    return store.layers[layer][blocks].permute(0, 3, 1, 2, 4).flatten(0, 1)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("tokens", [1, BLOCK_TOKENS, 2 * BLOCK_TOKENS + 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_just_the_named_tokens_and_layers_move_between_scattered_blocks(dtype, tokens, compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr("kvrelay.kernels.copying.native_copy", None)
    states = [replace(state, dtype=dtype) for state in STATES]
    source, target = (PageStore(states, 8, torch.device("cpu")) for _ in range(2))
    for layer in source.layers:
        layer.copy_(torch.rand(layer.shape) + 1)
    layers, here, there = range(1, 3), [5, 0, 3], [2, 7, 1]
    buffer = torch.empty(source.bytes_of(layers, tokens), dtype=torch.uint8)
    source.read(Pages(layers, here, tokens), buffer)
    target.write(Pages(layers, there, tokens), buffer)
    for layer in layers:
        assert torch.equal(by_token(target, layer, there)[:tokens], by_token(source, layer, here)[:tokens])
    assert sum(layer.float().count_nonzero() for layer in target.layers) * dtype.itemsize == len(buffer)
