"""Prompt logprobs from the executor, against transformers in float32."""

from itertools import pairwise

import pytest
import torch

from kvrelay.engine.executor import Executor
from kvrelay.engine.launched import LOWEST_LOGPROB
from kvrelay.engine.step import BlockIds, SamplerSetup, ScheduledSequence, Scoring, Step, step_work
from kvrelay.engine.storage import CacheStorage
from kvrelay.models.model import SCORED_AT_ONCE
from kvrelay.protocol.job import Sampling
from tests.support import tiny
from tests.support.engines import KERNEL_SETS, execute, load
from tests.support.families import peer, saved

PROMPT = tuple(tiny.prompt(SCORED_AT_ONCE + 60, "scoring"))
OTHER = tuple(tiny.prompt(9, "other"))
TOP = 3


def chunk(job, tokens, start, end, blocks, slot, scores=True):
    samples = end == len(tokens)
    return ScheduledSequence(
        job,
        start,
        end,
        tokens[start:end],
        BlockIds(tuple(blocks), (), (slot,)),
        samples,
        SamplerSetup(Sampling(1), end, ()) if samples else None,
        scoring=Scoring(tokens[start + 1 : end + 1], TOP) if scores else None,
    )


def score(model, cuts):
    """Return the results of each chunk of PROMPT, and of a prompt without logprobs that goes before each."""
    executor, results = Executor(model, CacheStorage(model, 16, 4)), []
    for start, end in pairwise(cuts):
        parts = [chunk("other", OTHER, 0, len(OTHER), [15], 1, False), chunk("job", PROMPT, start, end, range(14), 0)]
        step = Step(model.fingerprint.weights, tuple(parts), step_work(parts), ("other",))
        results.append(execute(executor, step).sequences)
    return zip(*results, strict=True)


def assert_scores_as(model, expected_model):
    others, chunks = score(model, (0, 20, len(PROMPT)))
    scored = [each for result in chunks for each in result.prompt_logprobs]
    with torch.no_grad():
        expected = expected_model(torch.tensor([PROMPT]), use_cache=False).logits[0].log_softmax(-1)
        other_token = int(expected_model(torch.tensor([OTHER]), use_cache=False).logits[0, -1].argmax())
    assert tuple(each.token for each in scored) == PROMPT[1:]
    torch.testing.assert_close(
        torch.tensor([[each.logprob, *(logprob for _, logprob in each.likeliest)] for each in scored]),
        torch.cat([expected[:-1].gather(1, torch.tensor(PROMPT[1:])[:, None]), expected[:-1].topk(TOP).values], 1),
        atol=1e-3,
        rtol=0,
    )
    assert [each.likeliest[0][0] for each in scored] == expected[:-1].argmax(1).tolist()
    assert chunks[-1].tokens[0].token == int(expected[-1].argmax())
    assert all(result.tokens[0].token == other_token and not result.prompt_logprobs for result in others)


@pytest.mark.parametrize("kernels", [KERNEL_SETS[0], "reference"])
def test_the_tuned_back_end_scores_as_transformers_does(tiny_folder, kernels):
    assert_scores_as(load(tiny_folder, kernels=kernels), tiny.random_model())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "name", ["recurrent_gemma", "gemma2", "gemma3_text", "deepseek_v3", "qwen3_next", "mamba", "rwkv"]
)
def test_other_families_score_as_transformers_does(name, tmp_path_factory):
    assert_scores_as(load(saved(name, tmp_path_factory)), peer(name))


@pytest.mark.parametrize("backend", ["tuned", "general"])
def test_the_head_never_gets_a_whole_long_chunk(backend, tiny_folder, tmp_path_factory, monkeypatch):
    model, rows = load(tiny_folder if backend == "tuned" else saved("llama with mish", tmp_path_factory)), []
    owner, name = (model, "_logits") if backend == "tuned" else (model._model._module.lm_head, "forward")
    head = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda hidden: rows.append(hidden.shape[-2]) or head(hidden))
    score(model, (0, len(PROMPT)))
    assert max(rows) == SCORED_AT_ONCE


@pytest.mark.parametrize("poison", [-torch.inf, torch.nan])
def test_no_logprob_is_infinite_or_nan(tiny_folder, monkeypatch, poison):
    model = load(tiny_folder)
    head = model._logits
    monkeypatch.setattr(model, "_logits", lambda hidden: head(hidden).index_fill(1, torch.arange(299), poison))
    _, [result] = score(model, (0, 20))
    if poison == -torch.inf:
        assert {(each.logprob, len(each.likeliest)) for each in result.prompt_logprobs} == {(LOWEST_LOGPROB, 2)}
    else:
        assert "NaN" in result.error
