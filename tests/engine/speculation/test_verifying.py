"""An answer is the same with any drafter as with none."""

import pytest
from llguidance import LLMatcher

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.engine.engine import Engine
from kvrelay.engine.masks import Constraint
from kvrelay.protocol.job import Failed
from tests.support import state_kinds, tiny
from tests.support.engines import KERNEL_SETS, finish, fix_costs, load, run, steps, submit, tokens_of
from tests.support.scheduling import COSTS, KnowingDrafter
from tests.support.tiny import EOS

STOP = frozenset([EOS])
KINDS = {
    "greedy": {"temperature": 0.0},
    "sampled": {"top_p": 0.9, "top_k": 40},
    "logprobs": {"logprobs": 3},
    "processed logprobs": {"logprobs": 2, "processed_logprobs": True, "min_p": 0.05},
    "penalties": {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": 0.9},
    "a stop": {"stop_tokens": frozenset(range(10))},
    "min_tokens": {"min_tokens": 23, "logit_bias": {EOS: 50}, "stop_tokens": STOP},
    "a grammar": {"grammar": LLMatcher.grammar_from_regex("([a-f]{3}-){9}"), "stop_tokens": STOP, "logprobs": 1},
}
JOBS = [
    (tiny.prompt(20 + seed, seed), {"max_tokens": 50, "temperature": 1.0, "seed": seed} | kind)
    for seed, kind in enumerate(KINDS.values())
]


def new_engine(folder, kernels="auto", dtype="float32", pool_tokens=2048, **options):
    engine = Engine(load(folder, dtype, kernels), pool_tokens, **options)
    engine.executor.grammars.set_vocabulary(Tokenizer(folder).vocabulary)
    fix_costs(engine, step_s=1.0, stream_s=1e-3)
    return engine


def answers(engine, jobs=JOBS):
    """Return each job's samples, and the tokens that were drafted and accepted for it."""
    events = [submit(engine, prompt, **sampling)[1] for prompt, sampling in jobs]
    finish(engine)
    counts = [(sum(token.drafted for token in job), sum(token.accepted for token in job)) for job in events]
    return [[token.sampled for token in job] for job in events], counts


def tokens(samples):
    return [[sampled.token for sampled in job] for job in samples]


def give_drafts(engine, expected, jobs=JOBS):
    known = {tuple(prompt): prompt + answer for (prompt, _), answer in zip(jobs, tokens(expected), strict=True)}
    drafter = KnowingDrafter(lambda stream, count: known[tuple(stream.job.prompt)][stream.tokens.length :][:count])
    engine.scheduler.speculator.drafters.append(drafter)
    return engine


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernels", KERNEL_SETS[:-1])
def test_drafts_change_no_token_and_no_bit_of_a_logprob(tiny_folder, kernels, dtype):
    expected, _ = answers(new_engine(tiny_folder, kernels, dtype))
    got, counts = answers(give_drafts(new_engine(tiny_folder, kernels, dtype), expected))
    assert got == expected
    assert all(drafted > accepted > 0 for drafted, accepted in counts)


@pytest.mark.parametrize(
    "options",
    [{"kernels": "reference"}, {"overlap": True}, {"overlap": True, "pool_tokens": 208, "chunk_tokens": 16}],
    ids=["reference", "overlap", "preemption"],
)
def test_drafts_change_no_token(tiny_folder, options):
    expected, _ = answers(new_engine(tiny_folder))
    got, counts = answers(give_drafts(new_engine(tiny_folder, **options), expected))
    assert tokens(got) == tokens(expected) and any(accepted for _, accepted in counts)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("kind", state_kinds.KINDS)
@pytest.mark.parametrize(
    "options",
    [{"overlap": True, "pool_tokens": 400} | state_kinds.SMALL_POOLS, {}, {"kernels": "reference"}],
    ids=["overlap and preemption", "alone", "reference"],
)
def test_each_kind_of_state_is_rolled_back_to_the_last_accepted_token(kind, options, tmp_path_factory):
    folder = state_kinds.saved(kind, tmp_path_factory)
    jobs = [(tiny.prompt(30 + 9 * seed, seed), {"max_tokens": 80, "temperature": 0.0}) for seed in range(4)]
    expected, _ = answers(new_engine(folder), jobs)
    engine = give_drafts(new_engine(folder, **options), expected, jobs)
    got, counts = answers(engine, jobs)
    assert tokens(got) == tokens(expected) and all(drafted > accepted > 0 for drafted, accepted in counts)

    # The last answer's end state was cached by steps that had drafts.
    engine.scheduler.speculator.drafters.clear()
    longer = jobs[-1][0] + tokens(expected)[-1]
    warm, cold = (run(each, longer, max_tokens=4, temperature=0.0) for each in (engine, new_engine(folder)))
    assert warm[0].stats.cached == 128 and tokens_of(warm) == tokens_of(cold)


def test_the_prefix_cache_holds_nothing_of_a_rejected_token(tiny_folder):
    [expected], _ = answers(new_engine(tiny_folder), JOBS[:1])
    engine = give_drafts(new_engine(tiny_folder), [expected], JOBS[:1])
    answers(engine, JOBS[:1])
    engine.scheduler.speculator.drafters.clear()
    longer = JOBS[0][0] + tokens([expected])[0]
    warm, cold = (run(each, longer, max_tokens=1, logprobs=5) for each in (engine, new_engine(tiny_folder)))
    assert warm[0].stats.cached == 64 and warm[0].sampled == cold[0].sampled


def test_tokens_before_a_failure_in_mid_draft_are_delivered(tiny_folder, monkeypatch):
    prompt, sampling = JOBS[-1]
    [expected], _ = answers(new_engine(tiny_folder), JOBS[-1:])
    engine, complete = give_drafts(new_engine(tiny_folder), [expected], JOBS[-1:]), Constraint.complete

    def stick_at_the_fifth_token(constraint, allowed, position):
        ending = complete(constraint, allowed, position)
        constraint._is_stuck = position == len(prompt) + 4
        return ending

    monkeypatch.setattr(Constraint, "complete", stick_at_the_fifth_token)
    *delivered, failure = run(engine, prompt, **sampling)
    assert [token.sampled for token in delivered] == expected[:4]
    assert isinstance(failure, Failed) and failure.is_grammar_error


def with_draft_model(folder, draft_folder, **options):
    engine = new_engine(folder, draft_model=load(draft_folder), **options)
    engine.scheduler.speculator.drafters[0].set_costs(COSTS._replace(step_s=1e-3, chunk_tokens=32))
    return engine


def test_a_draft_model_shares_the_targets_noise(tiny_folder):
    jobs = JOBS[:4]
    got, counts = answers(with_draft_model(tiny_folder, tiny_folder), jobs)
    assert tokens(got) == tokens(answers(new_engine(tiny_folder), jobs)[0])
    assert all(drafted == accepted > 35 for drafted, accepted in counts)


@pytest.mark.parametrize("changes", [{"vocab_size": 280}, {"vocab_size": 320, "max_position_embeddings": 40}], ids=str)
def test_a_bad_draft_model_changes_no_token(tiny_folder, tmp_path, changes):
    draft_folder = tiny.save(tiny.random_model(seed=1, num_hidden_layers=1, **changes), tmp_path)
    got, counts = answers(with_draft_model(tiny_folder, draft_folder, pool_tokens=400))
    assert tokens(got) == tokens(answers(new_engine(tiny_folder))[0]) and any(drafted for drafted, _ in counts)


def test_a_draft_model_catches_up_in_chunks_and_only_once_for_a_cached_prefix(tiny_folder):
    engine, prompt = with_draft_model(tiny_folder, tiny_folder), tiny.prompt(100, 0)

    def catch_ups(ending):
        _, events = submit(engine, prompt + ending, max_tokens=30)
        drafts = [step.sequences[0].draft for step in iter(steps(engine).__next__, None) if step.has_drafts]
        assert sum(token.accepted for token in events) == sum(draft.length for draft in drafts) > 0
        return [(draft.catch_up.start, draft.length > 0) for draft in drafts]

    assert catch_ups([1])[:4] == [(0, False), (32, False), (64, False), (96, True)]
    assert catch_ups([2])[0] == (96, True)


def test_a_draft_model_that_is_no_faster_drafts_nothing(tiny_folder):
    engine = with_draft_model(tiny_folder, tiny_folder)
    engine.scheduler.speculator.drafters[0].set_costs(engine.scheduler.costs)
    assert answers(engine, JOBS[:1])[1] == [(0, 0)]
