"""Power retention against its quadratic form. With a head size of 14, the first fold comes at 64 tokens."""

from itertools import pairwise

import pytest
import torch

from kvrelay.cache.windows import FoldedWindow, folded_window
from kvrelay.engine.engine import Engine
from kvrelay.errors import ModelError
from kvrelay.kernels.batch import Span
from kvrelay.models.select import select_spec
from kvrelay.routing.costs import LinkCosts
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, local_cluster
from tests.support.engines import KERNEL_SETS, load, transformers_greedy
from tests.support.retention import random_brumby

SHAPE = {"head_dim": 14, "num_attention_heads": 6, "hidden_size": 72, "switch_over_seq_len": 32}
PROMPT = tiny.prompt(330, "retention")
BLOCKS = list(range(21))[::-1]
CLOSE = {"atol": 2e-3, "rtol": 0}


@pytest.fixture(scope="module")
def quadratic():
    return random_brumby(**SHAPE).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(quadratic, tmp_path_factory):
    return tiny.save(quadratic, tmp_path_factory.mktemp("brumby"))


@pytest.fixture(scope="module")
def logits(quadratic):
    return quadratic(torch.tensor([PROMPT]), use_cache=False).logits[0]


def poisoned_pages(model):
    stores = model.new_store(model.states, len(BLOCKS)), model.new_store(model.snapshot_states, 2)
    return [layer.fill_(torch.nan) for store in stores for layer in store.layers]


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize(
    "ends", [[330], [1, 40, 63, 64, 65, 96, 300, 330], range(50, 100)], ids=["whole", "chunks", "tokens"]
)
def test_logits_equal_the_quadratic_form_however_the_prompt_is_chunked(folder, logits, kernels, ends):
    model = load(folder, "float32", kernels)
    pages = poisoned_pages(model)
    assert model.window == FoldedWindow(64, 32)
    for start, end in pairwise([0, *ends]):
        [last] = model.forward(PROMPT[start:end], [Span(BLOCKS, start, end, slot=1)], pages, [0])
        torch.testing.assert_close(last, logits[end - 1], **CLOSE)
        for layer in pages[: len(model.states)]:
            layer[BLOCKS[: model.window.start(end) // 16]] = torch.nan
        assert all(layer[1].isnan().all() == (end < 64) for layer in pages[len(model.states) :])


def test_the_folded_tokens_change_the_logits(folder, logits):
    model = load(folder)
    pages = poisoned_pages(model)
    model.forward(PROMPT[:140], [Span(BLOCKS, 0, 140)], pages, [])
    for layer in pages[len(model.states) :]:
        layer.zero_()
    [last] = model.forward(PROMPT[140:141], [Span(BLOCKS, 140, 141)], pages, [0])
    assert (last - logits[140]).abs().max() > 0.1


@pytest.mark.parametrize("accepted", range(5))
def test_only_accepted_drafts_are_folded(folder, logits, accepted):
    model = load(folder)
    pages = poisoned_pages(model)
    model.forward(PROMPT[:93], [Span(BLOCKS, 0, 93)], pages, [])
    end = 94 + accepted
    spans = [Span(BLOCKS, position, position + 1, is_draft=position > 93) for position in range(93, 98)]
    verified = model.forward(PROMPT[93:end] + [7] * (4 - accepted), spans, pages, range(5))
    torch.testing.assert_close(verified[: 1 + accepted], logits[93:end], **CLOSE)
    model.accept_drafts([accepted], pages)
    [last] = model.forward(PROMPT[end:110], [Span(BLOCKS, end, 110)], pages, [0])
    torch.testing.assert_close(last, logits[109], **CLOSE)


async def test_a_hand_off_sends_the_smaller_of_the_kv_cache_and_the_state(quadratic, folder):
    token_bytes, state_bytes = 3 * 2 * (2 * 14 + 1) * 4, 3 * 2 * 1584 * 4
    sent = {50: 50 * token_bytes, 70: state_bytes + 6 * token_bytes, 326: state_bytes + 6 * token_bytes}
    async with local_cluster(folder) as cluster:
        for length, size in sent.items():
            prompt = tiny.prompt(length, length)
            answer = await cluster.client.generate(prompt, max_tokens=30, **GREEDY | SPLIT)
            assert answer.choices[0].token_ids == transformers_greedy(quadratic, prompt, 30)
            assert (answer.report.tokens.kv, answer.report.wire_bytes) == (length, size)
            assert size <= length * token_bytes


@pytest.mark.parametrize("codec", ["int8", "fp8"])
def test_a_lossy_codec_leaves_the_pages_as_they_are(folder, codec):
    sizes = Engine(load(folder, "bfloat16"), 64, snapshot_slots=1).scheduler.sizes
    assert sizes.encoding("kv", codec, LinkCosts(message_s=1e-4, byte_s=1e-6), streams=0) == ("plain", 1.0)


def test_a_head_of_128_values_is_first_folded_at_8448_tokens():
    assert folded_window(128 * 129 // 2 * 129 * 4, 257 * 2, 8192) == FoldedWindow(8448, 256)


@pytest.mark.parametrize("change", [{"p": 4}, {"use_exp": True}, {"switch_over_seq_len": "soon"}])
def test_a_setting_that_is_not_implemented_is_refused_by_name(quadratic, tmp_path, change):
    quadratic.save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, **change)
    with pytest.raises(ModelError, match=f"has {next(iter(change))} = "):
        select_spec(tmp_path)
