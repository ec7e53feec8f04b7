"""Every kernel set's sampler against the definition in kvrelay/kernels/sampling.py."""

import math
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from kvrelay.kernels.sampling import MIX_FIRST, MIX_SECOND, RESULT, SETTINGS, LogprobsMode, SamplingState, noise_key
from kvrelay.kernels.select import select_kernels, vector_sets
from tests.gpu.conftest import triton_kernels

KERNEL_SETS = [("cpu", name) for name in ("reference", *vector_sets())]
KERNEL_SETS += [pytest.param((None, "triton"), marks=pytest.mark.slow)] if find_spec("triton") else []
DEFAULTS = {"key": noise_key(0, 0), "temperature": 1, "top_p": 1, "repetition_penalty": 1}
FILTERS = [
    {},
    {"temperature": 0.4},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.7, "min_p": 0.05},
]
DRAWS = 4000


@pytest.fixture(params=KERNEL_SETS, ids=lambda param: param[1])
def kernels(request, use_threads):
    device, name = request.param
    if name == "triton":
        return triton_kernels(torch.float32)
    use_threads(2)
    return select_kernels(device, "float32", name)


def skip_in_the_interpreter(kernels):
    if kernels.name == "triton" and kernels.device.type == "cpu":
        pytest.skip("thousands of draws would take minutes, and other tests compare the tokens with the definition")


def settings_of(rows, **options):
    """Each option is one value for all rows, or a value for each."""
    settings = np.zeros(rows, SETTINGS)
    for name, value in (DEFAULTS | options).items():
        settings[name] = value
    return settings


def state_of(kernels, settings, vocabulary, counts=-7, biases=math.nan):
    """The default counts and biases stand for memory that was never written."""
    state = SamplingState(len(settings), vocabulary, kernels.device)
    state.settings.copy_(torch.from_numpy(settings.view(np.int32).reshape(state.settings.shape)))
    state.counts[:], state.biases[:] = torch.as_tensor(counts), torch.as_tensor(biases)
    return state


def run(kernels, logits, state, slots, positions):
    logits = torch.tensor(logits, dtype=torch.float32, device=kernels.device).contiguous()
    slots, positions = (torch.tensor(x, dtype=torch.int32, device=kernels.device) for x in (slots, positions))
    before = logits.clone()
    results = kernels.sample(logits, slots, positions, state)
    assert torch.equal(logits.view(torch.int32), before.view(torch.int32))
    return results.cpu().numpy().view(RESULT)[:, 0]


def sample(kernels, logits, rows=None, positions=None, counts=-7, biases=math.nan, **options):
    """Sample each row of `logits`, or one row `rows` times. Row i is at position i unless `positions` are given."""
    logits = np.atleast_2d(logits) if rows is None else np.tile(logits, (rows, 1))
    rows, vocabulary = logits.shape
    state = state_of(kernels, settings_of(rows, **options), vocabulary, counts, biases)
    return run(kernels, logits, state, np.arange(rows), np.arange(rows) if positions is None else positions)


def random_logits(*shape):
    return np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)


def exact_distribution(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = np.asarray(scores, np.float64)
    weights = np.exp((scores - scores.max()) / temperature)
    is_better = scores[None, :] > scores[:, None]
    if top_k:
        weights *= is_better.sum(1) < top_k
    if top_p < 1:
        weights *= ((is_better * weights).sum(1) < top_p * weights.sum()) | (scores == scores.max())
    weights *= weights >= min_p
    return weights / weights.sum()


def exact_noise(key, position, vocabulary):
    def mix(x):
        x = (x ^ x >> 16) * MIX_FIRST % 2**32
        x = (x ^ x >> 15) * MIX_SECOND % 2**32
        return x ^ x >> 16

    tokens = np.arange(vocabulary, dtype=np.uint64)
    bits = mix(mix((tokens + mix((key[0] + position) % 2**32)) % 2**32) ^ mix(key[1] ^ position))
    return -np.log1p(-np.minimum((bits + 0.5) / 2**32, 1 - 2**-24))


def assert_drawn_from(tokens, distribution):
    """A chi-square test at about one false alarm in 30,000, with the rare tokens pooled in one cell."""
    observed, expected = np.bincount(tokens, minlength=len(distribution)), distribution * len(tokens)
    assert not observed[distribution == 0].any()
    is_rare = expected < 5
    observed, expected = (np.append(cells[~is_rare], cells[is_rare].sum()) for cells in (observed, expected))
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
    variance = 2 / (9 * (len(expected) - 1))  # This is Wilson and Hilferty's normal approximation.
    assert statistic < (len(expected) - 1) * (1 - variance + 4 * math.sqrt(variance)) ** 3


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_tokens_follow_the_exact_distribution(kernels, options):
    skip_in_the_interpreter(kernels)
    logits = random_logits(37)
    assert_drawn_from(sample(kernels, logits, DRAWS, **options)["token"], exact_distribution(logits, **options))


@pytest.mark.parametrize("varied", ["position", "seed", "choice"])
def test_neighbouring_draws_are_independent(kernels, varied):
    skip_in_the_interpreter(kernels)
    logits, draws = random_logits(5) / 3, range(DRAWS)
    keys = [noise_key(i if varied == "seed" else 0, i if varied == "choice" else 0) for i in draws]
    tokens = sample(kernels, logits, DRAWS, None if varied == "position" else [9] * DRAWS, key=keys)["token"]
    distribution = exact_distribution(logits)
    assert_drawn_from(5 * tokens[::2] + tokens[1::2], np.outer(distribution, distribution).flatten())


@pytest.mark.parametrize("vocabulary", [21, 64, 333])
@pytest.mark.parametrize("options", [*FILTERS, {"top_p": 0.05, "temperature": 30}, {"top_p": 0}], ids=str)
def test_each_token_is_the_winner_that_the_definition_gives(kernels, vocabulary, options):
    logits, key = random_logits(16, vocabulary), noise_key(3, 1)
    logits[8:] = logits[8:].round()
    logits[::3, ::2] = -np.inf
    winners = [
        (exact_distribution(row, **options) / exact_noise(key, position, vocabulary)).argmax()
        for position, row in enumerate(logits)
    ]
    assert sample(kernels, logits, key=key, **options)["token"].tolist() == winners


def mixed_batch(rows=24, vocabulary=5003):
    choose = np.random.default_rng(1).choice
    logits = random_logits(rows, vocabulary)
    return logits, {
        "key": [noise_key(row, 0) for row in range(rows)],
        "temperature": choose([0, 0.7, 1, 5], rows),
        "top_k": choose([0, 0, 1, 50, vocabulary - 1], rows),
        "top_p": choose([1, 0.9, 0.01], rows),
        "min_p": choose([0, 0, 0.02], rows),
        "has_penalty": choose(2, rows),
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.25,
        "counts": choose([0, 0, 0, 1, 2, 7], logits.shape),
        "has_bias": choose(2, rows),
        "biases": choose([0, 0, 0, 2, -100], logits.shape),
        "logprobs_mode": choose(list(LogprobsMode), rows),
        "top_logprobs": choose([0, 3, 20], rows),
    }


def test_every_set_agrees_with_the_reference_on_a_mixed_batch(kernels):
    logits, options = mixed_batch()
    results, expected = (sample(k, logits, **options) for k in (kernels, select_kernels("cpu", "float32", "reference")))
    for name in RESULT.names:
        np.testing.assert_allclose(results[name], expected[name], atol=1e-5, err_msg=name)


def test_a_row_depends_on_neither_its_batch_nor_its_slot(kernels):
    logits, options = mixed_batch()
    together = sample(kernels, logits, **options)
    counts, biases = options.pop("counts"), options.pop("biases")
    state = state_of(kernels, settings_of(len(logits), **options)[::-1].copy(), logits.shape[1])
    state.counts[:], state.biases[:] = torch.tensor(counts).flip(0), torch.tensor(biases).flip(0)
    for row in range(len(logits)):
        assert run(kernels, logits[row : row + 1], state, [len(logits) - 1 - row], [row]) == together[row]


def test_greedy_takes_the_first_of_the_highest(kernels):
    logits = np.zeros((3, 70))
    logits[1, [69, 33, 41]], logits[2, 69] = 1, 1
    assert sample(kernels, logits, temperature=0, top_k=5, top_p=0.5)["token"].tolist() == [0, 33, 69]


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}], ids=str)
def test_equal_scores_stay_together(kernels, options):
    assert set(sample(kernels, [1, 3, 2.99, 3, 3], 100, **options)["token"]) == {1, 3, 4}


def test_penalties_and_bias_change_the_scores(kernels):
    logits, counts = [2, -1, 2, -1, 1, 0.5, 0], [1, 1, 2, 5, 6, 0, 0]
    scores = [1, -2, 1 - 0.75, -2 - 1 + 3, 0.5 - 1.25, 0.5, -1]
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    biases = [0, 0, 0, 3, 0, 0, -1]
    changed = sample(kernels, logits, 300, counts=counts, biases=biases, has_penalty=1, has_bias=1, **penalties)
    assert (changed == sample(kernels, scores, 300)).all()


def test_tokens_are_recorded_in_their_slots(kernels):
    settings = settings_of(4, temperature=0, has_penalty=[0, 0, 0, 1], frequency_penalty=1)
    state = state_of(kernels, settings, 3, counts=[0, 1, 0])
    steps = [run(kernels, [[0, 2.5, 1], [0, 1, 2]], state, [3, 1], [i, i])["token"].tolist() for i in range(3)]
    assert steps == [[1, 2], [1, 2], [2, 2]]
    assert state.last_tokens.tolist() == [0, 2, 0, 2]
    assert state.counts.tolist() == [[0, 1, 0], [0, 1, 0], [0, 1, 0], [0, 5, 2]]


@pytest.mark.parametrize(("vocabulary", "count"), [(1, 1), (5, 5), (100, 0), (100, 3), (1001, 20)])
def test_logprobs_are_those_of_the_logits_with_ties_in_order_of_id(kernels, vocabulary, count):
    logits = random_logits(4, vocabulary).round()
    logits[1, 2:], logits[2] = -np.inf, np.minimum(logits[2], 0)
    options = {"has_bias": [1, 0, 0, 1], "biases": random_logits(vocabulary), "temperature": 0.5, "top_p": 0.9}
    results = sample(kernels, logits, logprobs_mode=1, top_logprobs=count, **options)
    for result, row in zip(results, logits, strict=True):
        logprobs, top = torch.tensor(row).double().log_softmax(0).numpy(), np.argsort(-row, kind="stable")[:count]
        assert result["top_tokens"][:count].tolist() == top.tolist()
        np.testing.assert_allclose(result["top_logprobs"][:count], logprobs[top], atol=1e-5)
        assert result["logprob"] == pytest.approx(logprobs[result["token"]], abs=1e-5)


@pytest.mark.parametrize("options", [*FILTERS, {"top_p": 0}, {"top_k": 30, "top_p": 0.99}, {"temperature": 0}], ids=str)
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(kernels, options):
    logits, biases = random_logits(6, 150), np.zeros((6, 150))
    logits[3:] = logits[3:].round()
    biases[1::3, 5:], biases[2::3, ::2] = -np.inf, 3
    common = {"has_bias": 1, "biases": biases, "top_logprobs": 20} | options
    raw, results = (sample(kernels, logits, logprobs_mode=mode, **common) for mode in list(LogprobsMode)[1:])
    assert results["token"].tolist() == raw["token"].tolist()
    for result, scores in zip(results, logits + biases, strict=True):
        distribution = exact_distribution(scores, **options if options.get("temperature", 1) else {})
        top = np.argsort(-distribution, kind="stable")[:20]
        assert result["top_tokens"].tolist() == top.tolist()
        np.testing.assert_allclose(np.exp(result["top_logprobs"]), distribution[top], rtol=1e-4)
        assert np.exp(result["logprob"]) == pytest.approx(distribution[result["token"]], rel=1e-4)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 3, "top_p": 0.5, "logprobs_mode": 1}], ids=str)
def test_a_row_with_nan_or_no_finite_highest_score_is_invalid_and_harms_no_other(kernels, options):
    logits = random_logits(6, 67)
    logits[0, 3], logits[1, 66], logits[2, 40], logits[3], logits[4, :66] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    results = sample(kernels, logits, **options)
    assert results["is_valid"].tolist() == [0, 0, 0, 0, 1, 1]
    assert results["token"][:5].tolist() == [0, 0, 0, 0, 66]


def test_the_reference_reads_no_value_on_the_host_when_it_runs_on_another_device():
    kernels, meta = select_kernels("cpu", "float32", "reference"), torch.device("meta")
    rows = torch.empty(3, dtype=torch.int32, device=meta)
    assert kernels.sample(torch.empty(3, 50, device=meta), rows, rows, SamplingState(4, 50, meta)).is_meta


@pytest.mark.parametrize("name", vector_sets())
@pytest.mark.parametrize("slot", [-1, 2])
def test_a_slot_outside_the_state_is_refused(name, slot):
    kernels = select_kernels("cpu", "float32", name)
    with pytest.raises(IndexError, match="not among"):
        run(kernels, [[0, 1]], state_of(kernels, settings_of(2), 2), [slot], [0])
