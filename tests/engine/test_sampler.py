from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from kvrelay.engine.sampler import SequenceSampler, lowest_kept_score
from kvrelay.engine.step import SamplerSetup
from kvrelay.errors import KvrelayError
from kvrelay.protocol.job import Sampling

LOGITS = np.array([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, -0.5], dtype=np.float32)
PROMPT = [1, 2]


def pick(logits=LOGITS, generated=(), **fields):
    history = (*PROMPT, *generated)
    setup = SamplerSetup(Sampling(**{"max_tokens": 99} | fields), len(PROMPT), history)
    return SequenceSampler(setup).sample(logits, len(history))


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 3},
        {"temperature": 2.0, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.7},
    ],
    ids=str,
)
@pytest.mark.parametrize("places", [range(8), [0, 1, 2, 255, 256, 600, 601, 999]], ids=["close", "apart"])
def test_draws_follow_the_distribution_that_transformers_samples_from(fields, places):
    logits = np.full(places[-1] + 1, -1e4, np.float32)
    logits[places] = LOGITS
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(logits)[None]
    for name, processor in processors.items():
        if name in fields:
            scores = processor(fields[name])(torch.tensor([PROMPT]), scores)
    expected = scores[0].softmax(-1)
    counts = Counter(pick(logits, seed=seed, **fields).token for seed in range(4000))
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 4000 for token in places] == pytest.approx(expected[places].tolist(), abs=0.025)


@pytest.mark.parametrize("top_p", [0.0, 0.1, 0.9, 0.999])
@pytest.mark.parametrize("spread", [0.01, 1, 5])
def test_top_p_keeps_what_a_full_sort_would(top_p, spread):
    scores = np.sort(np.random.default_rng(0).normal(0, spread, 5000).astype(np.float32))[::-1]
    scores -= scores[0]
    mass = np.exp(scores.astype(np.float64)).cumsum()
    lowest = lowest_kept_score(scores, np.exp(scores), Sampling(max_tokens=1, top_p=top_p))
    assert lowest == scores[np.searchsorted(mass, top_p * mass[-1])]


def test_the_noise_changes_with_the_seed_the_choice_and_the_position_alone():
    def draw(**changes):
        return pick(np.zeros(100_000, np.float32), temperature=1.0, **changes).token

    assert draw(generated=[5]) == draw(generated=[6])
    assert len({draw(), draw(seed=1), draw(choice=1), draw(generated=[5])}) == 4


@pytest.mark.parametrize("fields", [{"temperature": 1e-40}, {"temperature": 2e-6}, {"temperature": 1.0, "top_p": 0.0}])
def test_extreme_settings_give_the_likeliest_token(fields):
    assert {pick(seed=seed, **fields).token for seed in range(20)} == {1}


def test_presence_counts_once_and_frequency_each_time_and_neither_counts_the_prompt():
    assert pick(presence_penalty=2.0).token == pick(frequency_penalty=2.0).token == 1
    assert pick(generated=[1, 1], presence_penalty=0.3).token == 1
    assert pick(generated=[1, 1], frequency_penalty=0.3).token == 3
    assert pick(generated=[1], presence_penalty=0.6).token == 3


def test_logprobs_are_the_models_own_whatever_the_bias():
    sampled = pick(logit_bias={6: 100.0}, logprobs=2, temperature=0.3)
    expected = torch.tensor(LOGITS).log_softmax(-1).tolist()
    assert (sampled.token, sampled.logprob) == (6, pytest.approx(expected[6]))
    assert sampled.likeliest == ((1, pytest.approx(expected[1])), (3, pytest.approx(expected[3])))


def test_a_stop_token_is_the_reason_even_at_the_length_limit():
    assert pick(max_tokens=2).finish is None
    assert pick(max_tokens=2, generated=[0]).finish == "length"
    assert pick(max_tokens=2, generated=[0], stop_tokens=frozenset([1])).finish == "stop"


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error_not_a_token(poison):
    with pytest.raises(KvrelayError, match="logit of"):
        pick(np.array([0, poison, 1], np.float32))


def test_a_sampler_that_counts_its_own_tokens_chooses_as_one_that_is_given_them_all():
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    sampler, generated = SequenceSampler(SamplerSetup(Sampling(99, **penalties), len(PROMPT), tuple(PROMPT))), []
    for _ in range(30):
        token = sampler.sample(LOGITS, len(PROMPT) + len(generated)).token
        assert token == pick(generated=generated, **penalties).token
        generated.append(token)
    assert len(set(generated)) > 3
