"""Sampling options on their way from a job, through the persistent batch and a sampler, to a step's result."""

import numpy as np
import pytest
import torch
import transformers

from kvrelay.engine.launched import LaunchedStep, Samples
from kvrelay.engine.persistent_batch import PersistentBatch
from kvrelay.engine.step import BlockIds, SamplerSetup, ScheduledSequence, Step, step_work
from kvrelay.kernels.select import select_kernels
from kvrelay.protocol.job import Sampling

LOGITS = np.array([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, -0.5], dtype=np.float32)
PROMPT = [1, 2]
CPU = torch.device("cpu")


def sample(batch, logits, position, setups, removed=()):
    """Return the result of each job. `setups` has the jobs' settings, or None for those that the batch has."""
    parts = [ScheduledSequence(job, 0, position, (), BlockIds((), (), ()), True, setups[job]) for job in setups]
    launched = LaunchedStep(Step("", tuple(parts), step_work(parts), removed), CPU)
    entries, positions = batch.update(launched.step), [position] * len(parts)
    rows = torch.tensor([[entry.slot for entry in entries], positions], dtype=torch.int32)
    results = select_kernels().sample(torch.tensor(logits).repeat(len(parts), 1), *rows, batch.sampling)
    launched.samples = Samples(results, entries, positions)
    return launched.result().sequences


def setup_of(generated=(), **fields):
    return SamplerSetup(Sampling(**{"max_tokens": 99} | fields), len(PROMPT), (*PROMPT, *generated))


def result_of(logits=LOGITS, generated=(), **fields):
    batch = PersistentBatch(1, len(logits), CPU)
    return sample(batch, logits, len(PROMPT) + len(generated), {"job": setup_of(generated, **fields)})[0]


def pick(logits=LOGITS, generated=(), **fields):
    return result_of(logits, generated, **fields).tokens[0]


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
def test_draws_follow_the_distribution_that_transformers_samples_from(fields):
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, processor in processors.items():
        if name in fields:
            scores = processor(fields[name])(torch.tensor([PROMPT]), scores)
    expected = scores[0].softmax(-1)
    setups = {str(seed): setup_of(seed=seed, **fields) for seed in range(4000)}
    results = sample(PersistentBatch(len(setups), len(LOGITS), CPU), LOGITS, len(PROMPT), setups)
    counts = np.bincount([result.tokens[0].token for result in results], minlength=len(LOGITS))
    assert (counts > 0).tolist() == (expected > 0).tolist()
    assert counts / len(setups) == pytest.approx(expected.numpy(), abs=0.025)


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


def test_processed_logprobs_list_only_the_tokens_that_could_be_sampled():
    options = {"temperature": 0.5, "top_k": 2, "min_tokens": 1, "stop_tokens": frozenset([1]), "logprobs": 5}
    sampled = pick(processed_logprobs=True, **options)
    expected = (torch.tensor(LOGITS[[3, 5]]) / 0.5).log_softmax(-1).tolist()
    assert sampled.likeliest == ((3, pytest.approx(expected[0])), (5, pytest.approx(expected[1])))
    assert (sampled.token, sampled.logprob) in sampled.likeliest and sampled.token == pick(**options).token


def test_a_stop_token_is_the_reason_even_at_the_length_limit():
    assert pick(max_tokens=2).finish is None
    assert pick(max_tokens=2, generated=[0]).finish == "length"
    assert pick(max_tokens=2, generated=[0], stop_tokens=frozenset([1])).finish == "stop"


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error_not_a_token(poison):
    result = result_of(np.array([0, poison, 1], np.float32))
    assert "NaN or infinite" in result.error and not result.tokens


def test_a_sampler_that_counts_its_own_tokens_chooses_as_one_that_is_given_them_all():
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    batch, generated = PersistentBatch(1, len(LOGITS), CPU), []
    for _ in range(30):
        setup = None if generated else setup_of(**penalties)
        [result] = sample(batch, LOGITS, len(PROMPT) + len(generated), {"job": setup})
        assert result.tokens[0] == pick(generated=generated, **penalties)
        generated.append(result.tokens[0].token)
    assert len(set(generated)) > 3


@pytest.mark.parametrize("later", [{}, {"logit_bias": {0: 0.1}, "presence_penalty": 2.0}], ids=str)
def test_a_slot_keeps_nothing_of_its_previous_job(later):
    batch = PersistentBatch(1, len(LOGITS), CPU)
    sample(batch, LOGITS, 3, {"old": setup_of([1], logit_bias={6: 100.0}, presence_penalty=2.0, logprobs=2)})
    [result] = sample(batch, LOGITS, 2, {"new": setup_of(**later)}, removed=("old",))
    assert result == result_of(**later) and result.tokens[0].token == 1
