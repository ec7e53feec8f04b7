"""Drafts leave recurrent state unchanged, and accepting some of them advances it over exactly those."""

import pytest
import torch

from kvrelay.kernels.batch import Span
from tests.support import tiny
from tests.support.engines import KERNEL_SETS, load
from tests.support.families import peer, saved
from tests.support.quantized import empty_cache


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5"])
def test_each_sequence_goes_on_from_its_last_accepted_draft(name, kernels, tmp_path_factory):
    model = load(saved(name, tmp_path_factory), "float32", kernels)
    pages, drafted, accepted = empty_cache(model, 8), [3, 0, 2, 4], [2, 0, 0, 4]
    texts = [tiny.prompt(15 + count, slot) for slot, count in enumerate(drafted)]

    def span(slot, start, end, is_draft=False):
        return Span([2 * slot, 2 * slot + 1], start, end, slot, is_draft=is_draft)

    def expected(tokens):
        return peer(name)(torch.tensor([tokens])).logits[0]

    model.forward([t for text in texts for t in text[:14]], [span(slot, 0, 14) for slot in range(4)], pages, [])
    spans = [span(slot, at, at + 1, at > 14) for slot, text in enumerate(texts) for at in range(14, len(text))]
    logits = model.forward([t for text in texts for t in text[14:]], spans, pages, range(len(spans)))
    torch.testing.assert_close(logits, torch.cat([expected(text)[14:] for text in texts]), atol=5e-4, rtol=0)

    model.accept_drafts(accepted, pages)
    kept = [text[: 15 + count] for text, count in zip(texts, accepted, strict=True)]
    spans = [span(slot, len(text), len(text) + 1) for slot, text in enumerate(kept)]
    logits = model.forward([7] * 4, spans, pages, range(4))
    torch.testing.assert_close(logits, torch.stack([expected([*text, 7])[-1] for text in kept]), atol=5e-4, rtol=0)
