"""Compacting a context's segments, on tiny random models."""

from itertools import cycle

import pytest
import torch

from kvrelay.cache.compacted import SegmentLayout
from kvrelay.cache.recipe import REPEAT_ROOM, Recipe
from kvrelay.cache.segments import Segment
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import vector_sets
from kvrelay.kernels.threads import use_threads
from kvrelay.models.compaction import compactor
from kvrelay.models.compaction.compactor import SegmentCompactor
from kvrelay.models.compaction.matching import Queries, fit_head, score_keys
from kvrelay.models.model import ScoredRows
from tests.support import tiny
from tests.support.engines import load

TOKENS = tiny.prompt(tiny.CONTEXT, "compaction")
SEGMENTS = (Segment(0, 150, 3), Segment(150, 277, 2))
BLOCKS = list(reversed(range(70)))
VARIANTS = {
    "grouped queries": ("llama", {}, {}),
    "query and key norms": ("qwen3", {"head_dim": 32}, {}),
    "learned positions": ("gpt2", {}, {}),
    "partial RoPE": ("gpt_neox", {}, {}),
    "bfloat16 and int8 weights": ("llama", {}, {"dtype": "bfloat16", "quantization": "int8"}),
    "float16 and an FP8 cache": ("llama", {}, {"dtype": "float16", "kv_cache_dtype": "fp8"}),
    "reference kernels": ("llama", {}, {"kernels": "reference"}),
}


def load_variant(folder, family, changes, options):
    tiny.random_model(family, **changes).save_pretrained(folder)
    return load(folder, **options)


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    return load_variant(tmp_path_factory.mktemp("compaction"), *VARIANTS[request.param])


def logprobs(model, pool, tokens, span):
    logits = []
    model.forward(tokens, [span], pool.layers, [], scored=ScoredRows([len(tokens)], lambda *row: logits.append(row[2])))
    return torch.cat(logits).log_softmax(1)


class Compacted:
    def __init__(self, model, segments, tokens=TOKENS, steps=(200,), following=None):
        self.model, self.segments, self.tokens, end = model, segments, tokens, segments[-1].end
        self.pool = model.new_store(model.states, len(BLOCKS))
        layout, self.recipe, sizes = SegmentLayout(self.pool), Recipe("context", segments, tokens[:end]), cycle(steps)
        for index, segment in enumerate(segments):
            builder = SegmentCompactor(model, layout, self.recipe, index, BLOCKS, following or tokens[end : end + 16])
            work = range(segment.work)
            while work:
                size = next(sizes)
                builder.run(work[:size])
                work = work[size:]
        self.prefix, self.losses = layout.prefix(BLOCKS, segments), layout.losses(BLOCKS, segments)

    def state(self):
        prefix = self.prefix
        return prefix.pool[prefix.pages].float(), prefix.biases, prefix.first_entries

    def divergences(self, count=64):
        """Return the KL divergence from the whole cache, at each of the next tokens."""
        end = self.segments[-1].end
        span = Span(BLOCKS[self.recipe.slots // 16 :], 0, count, prefix=self.prefix)
        lossy = logprobs(self.model, self.pool, self.tokens[end : end + count], span)
        pool = self.model.new_store(self.model.states, len(BLOCKS))
        whole = logprobs(self.model, pool, self.tokens[: end + count], Span(BLOCKS, 0, end + count))[end:]
        return (whole.exp() * (whole - lossy)).sum(1)


def test_the_loss_falls_as_the_budget_grows_and_vanishes_if_every_key_fits(model):
    budgets = [(Segment(0, 150, blocks), Segment(150, 277, blocks)) for blocks in (1, 6, 11)]
    small, large, whole = (Compacted(model, segments).divergences().mean() for segments in budgets)
    assert whole < small / 50
    assert whole < large < small / 2


def test_fitting_beats_keeping_the_same_keys_unchanged(tiny_folder, monkeypatch):
    fitted = Compacted(load(tiny_folder), SEGMENTS).divergences(256).mean()
    monkeypatch.setattr(compactor, "fit_head", lambda _keys, values, _queries, kept: (values[kept], 0.0 * kept))
    assert fitted < Compacted(load(tiny_folder), SEGMENTS).divergences(256).mean()


@pytest.mark.skipif(not vector_sets(), reason="only the compiled kernels are batch-invariant")
def test_the_state_has_the_same_bits_for_any_steps_and_threads(model):
    if model.kernels.name == "reference":
        pytest.skip("the reference kernels are not batch-invariant")
    expected, threads = Compacted(model, SEGMENTS, steps=(1000,)), torch.get_num_threads()
    use_threads(3)
    try:
        built = Compacted(model, SEGMENTS, steps=(1, 16, 2, 77))
        assert torch.get_num_threads() == 3
    finally:
        use_threads(threads)
    assert torch.equal(built.pool.all_pages().view(torch.uint8), expected.pool.all_pages().view(torch.uint8))


def test_only_the_loss_depends_on_the_following_tokens(tiny_folder):
    first, second = (Compacted(load(tiny_folder), SEGMENTS, following=tokens) for tokens in ([5], TOKENS[:16]))
    assert all(map(torch.equal, first.state(), second.state()))
    assert first.losses[1] != second.losses[1]


def test_the_loss_is_the_divergence_on_the_tokens_after_the_segment(tiny_folder):
    alone = Compacted(load(tiny_folder), SEGMENTS[:1])
    divergences = alone.divergences(64)
    assert alone.losses[0] == pytest.approx(divergences[8:16].mean().item(), rel=1e-3)
    assert Compacted(load(tiny_folder), SEGMENTS).losses[0] == pytest.approx(divergences[16:].mean().item(), rel=1e-3)


def test_one_repeated_token_up_to_the_last_allowed_position_gives_a_finite_state(model):
    segments = (Segment(0, 500, 1), Segment(500, tiny.CONTEXT - REPEAT_ROOM, 8))
    built = Compacted(model, segments, [7] * tiny.CONTEXT)
    pages, biases, _ = built.state()
    assert pages.isfinite().all()
    assert (biases < 7).all()
    assert built.divergences().isfinite().all()
    assert all(0 <= loss < 10 for loss in built.losses)


def test_a_budget_that_holds_no_key_still_gives_a_usable_context(tmp_path):
    model = load_variant(tmp_path, "llama", {"num_hidden_layers": 1, "num_key_value_heads": 1}, {})
    built = Compacted(model, (Segment(0, 40, 1), Segment(40, 80, 1)))
    assert not len(built.prefix.pages)
    assert built.divergences().isfinite().all()


def random_head(elsewhere=-1e30):
    generator = torch.Generator().manual_seed(0)
    keys, values, vectors = (torch.randn(rows, 8, generator=generator) for rows in (20, 20, 600))
    return keys, values, Queries(vectors, torch.ones(600), torch.full((600,), elsewhere))


def test_one_key_stands_for_its_copies_with_their_mass_and_mean_value():
    keys, values, queries = random_head()
    keys[10:] = keys[:10]
    fitted, biases = fit_head(keys, values, queries, torch.arange(10))
    torch.testing.assert_close(biases.exp(), torch.full((10,), 2.0), atol=0.02, rtol=0)
    torch.testing.assert_close(fitted, (values[:10] + values[10:]) / 2, atol=0.05, rtol=0)


def test_a_head_that_attends_outside_the_segment_scores_its_keys_lower():
    assert score_keys(*random_head(elsewhere=30.0)).max() < score_keys(*random_head()).min() / 100


def test_a_head_with_low_scores_still_keeps_its_reserve(tiny_folder, monkeypatch):
    scales = cycle([1.0, 1e-9])
    monkeypatch.setattr(compactor, "score_keys", lambda *head: score_keys(*head) * next(scales))
    prefix = Compacted(load(tiny_folder), SEGMENTS[:1]).prefix
    counts = [int(part.isfinite().sum()) for part in prefix.biases.split(prefix.first_entries.diff().tolist())]
    assert min(counts) >= int(compactor.RESERVED_SHARE * sum(counts) / len(counts)) > 1
    assert max(counts) > 4 * min(counts)
