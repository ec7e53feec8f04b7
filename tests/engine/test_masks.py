"""Grammars and min_tokens in an engine: what is sampled, and when an answer ends."""

import json
import re
import threading
from functools import partial
from types import SimpleNamespace

import llguidance
import pytest
from llguidance import LLMatcher, LLParserLimits
from msgspec.structs import replace

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.engine import masks
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import Job, Sampling
from tests.support import tiny
from tests.support.engines import KERNEL_SETS, execute, finish, load, run, submit, tokens_of
from tests.support.tiny import EOS

PROMPT = tiny.prompt(20, 0)
STOP = frozenset([EOS])
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "tags": {"enum": [["a", "b"], None]}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
regex = LLMatcher.grammar_from_regex


@pytest.fixture(scope="module")
def vocabulary(tiny_folder):
    return Tokenizer(tiny_folder).vocabulary


@pytest.fixture
def new_engine(tiny_folder, vocabulary):
    def new(kernels="auto", pool_tokens=2048, **options):
        engine = Engine(load(tiny_folder, kernels=kernels), pool_tokens, **options)
        engine.executor.grammars.set_vocabulary(vocabulary)
        return engine

    return new


def answer(engine, **sampling):
    """Return the answer's text without the token that stopped it, and the reason for its end."""
    events = run(engine, PROMPT, **{"max_tokens": 120, "stop_tokens": STOP} | sampling)
    tokens, reason = tokens_of(events), events[-1].sampled.finish
    return bytes(tokens[:-1] if reason == "stop" else tokens).decode(), reason


@pytest.mark.parametrize("kernels", [KERNEL_SETS[0], "reference"])
@pytest.mark.parametrize("options", [{}, {"temperature": 2.0}, {"temperature": 1.0, "top_k": 3, "top_p": 0.5}], ids=str)
def test_an_answer_matches_its_schema(new_engine, kernels, options):
    text, reason = answer(new_engine(kernels), grammar=JSON, **options)
    assert reason == "stop" and list(json.loads(text)) == ["name", "tags"]


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"overlap": True, "pool_tokens": 192, "chunk_tokens": 16}])
def test_neither_neighbours_nor_overlap_nor_preemption_change_an_answer(new_engine, options):
    common = {"max_tokens": 70, "temperature": 1.0, "stop_tokens": STOP}
    kinds = [{"grammar": JSON}, {}, {"grammar": regex("([a-f]{3}-){15}")}, {"min_tokens": 40, "logit_bias": {EOS: 50}}]
    jobs = [(tiny.prompt(20 + seed, seed), common | kind | {"seed": seed}) for seed, kind in enumerate(kinds * 2)]
    engine = new_engine(**options)
    together = [submit(engine, prompt, **sampling)[1] for prompt, sampling in jobs]
    finish(engine)
    assert list(map(tokens_of, together)) == [tokens_of(run(new_engine(), p, **sampling)) for p, sampling in jobs]


@pytest.mark.parametrize("kind", [{"grammar": JSON}, {"min_tokens": 24, "logit_bias": {EOS: 50}}], ids=["json", "min"])
def test_another_worker_continues_an_answer_from_any_token(new_engine, kind):
    engine, options = new_engine(), {"max_tokens": 120, "temperature": 1.0, "stop_tokens": STOP} | kind
    whole = tokens_of(run(engine, PROMPT, **options))
    for cut in (1, 10, len(whole) - 2, len(whole) - 1):
        events = []
        job = Job(f"from-{cut}", [*PROMPT, *whole[:cut]], Sampling(**options), answered=cut)
        engine.submit(job, Purpose.GENERATE, events.append)
        finish(engine)
        assert tokens_of(events) == whole[cut:]


def test_a_bias_chooses_among_the_allowed_tokens_and_cannot_add_one(new_engine):
    bias = {ord("z"): 100.0, EOS: 100.0, ord("q"): 50.0}
    assert answer(new_engine(), grammar=regex("[a-y]{4}"), logit_bias=bias) == ("qqqq", "stop")


def test_raw_logprobs_ignore_the_mask(new_engine):
    free, masked = (
        run(new_engine(), PROMPT, max_tokens=1, logprobs=5, grammar=grammar)[0].sampled
        for grammar in (None, regex("7"))
    )
    assert masked.token == ord("7") and masked.likeliest == free.likeliest and masked.logprob < free.logprob


def stopping_at(letter):
    return {"stop_tokens": STOP | {ord(letter)}, "logit_bias": {ord(letter): 100.0}}


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        pytest.param("[ab]{3}c*", stopping_at("a"), "bbb", id="a stop token waits until the grammar accepts"),
        pytest.param("banana", stopping_at("a"), "banana", id="a stop token that the grammar needs is text"),
        pytest.param("a+", stopping_at("a") | {"min_tokens": 3}, "aaa", id="min_tokens uses a stop token as text"),
        pytest.param("a{1,9}", {"logit_bias": {EOS: 100.0}}, "a", id="the first place that accepts"),
        pytest.param("a{1,9}", {"logit_bias": {EOS: 100.0}, "min_tokens": 4}, "aaaa", id="min_tokens"),
        pytest.param("a{1,3}", {"min_tokens": 50}, "aaa", id="the grammar ends before min_tokens"),
        pytest.param("a{1,9}", {"logit_bias": {EOS: 100.0}, "stop_tokens": frozenset()}, "a" * 9, id="ignore_eos"),
        pytest.param("(a</s>é<s>)", {}, "a</s>é<s>", id="text that spells special tokens"),
        pytest.param("a{0}", {}, "", id="nothing"),
    ],
)
def test_an_answer_stops_only_where_it_matches(new_engine, pattern, options, expected):
    assert answer(new_engine(), grammar=regex(pattern), **options) == (expected, "stop")


def test_a_grammar_can_name_special_tokens(new_engine):
    events = run(new_engine(), PROMPT, max_tokens=9, stop_tokens=STOP, grammar='start: <s> "a" </s> "b"')
    assert tokens_of(events) == (tiny.BOS, ord("a"), EOS, ord("b"), EOS)


def test_max_tokens_cuts_an_answer_short(new_engine):
    assert answer(new_engine(), grammar=regex("a{9}"), max_tokens=4) == ("aaaa", "length")


@pytest.mark.parametrize("count", [0, 1, 5])
def test_min_tokens_holds_back_stop_tokens_and_keeps_the_bias(new_engine, count):
    bias = {EOS: 100.0, ord("x"): 90.0, ord("y"): 50.0}
    options = {"stop_tokens": STOP | {ord("x")}, "logit_bias": bias, "min_tokens": count}
    assert tokens_of(run(new_engine(), PROMPT, max_tokens=9, **options)) == (ord("y"),) * count + (EOS,)


def test_min_tokens_changes_nothing_in_an_answer_that_is_long_enough(new_engine):
    options = {"max_tokens": 12, "temperature": 1.0, "stop_tokens": STOP}
    with_minimum, without = (tokens_of(run(new_engine(), PROMPT, min_tokens=count, **options)) for count in (4, 0))
    assert with_minimum == without and len(without) == 12


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start: "abc" loop\nloop: loop "d"', "NoExtension"),
        ('start: "abc" tree\ntree: tree tree | "d"', "items"),
    ],
    ids=["a dead end", "a limit"],
)
@pytest.mark.parametrize("slow_step_s", [-1, 1e9], ids=["timed", "batched"])
def test_a_matchers_error_fails_its_own_request_for_good(new_engine, monkeypatch, grammar, reason, slow_step_s):
    monkeypatch.setattr(masks, "SLOW_STEP_S", slow_step_s)
    monkeypatch.setattr(llguidance, "LLParserLimits", partial(LLParserLimits, max_items_in_row=20))
    engine, errors = new_engine(), []
    failing, _ = submit(engine, PROMPT, max_tokens=60, grammar=grammar)
    _, neighbour = submit(engine, PROMPT, max_tokens=60, grammar=regex("[a-z]+"))
    while step := engine.scheduler.schedule():
        result = execute(engine.executor, step)
        errors += [(s.job, each) for s, each in zip(step.sequences, result.sequences, strict=True) if each.error]
        with engine.commands() as scheduler:
            scheduler.update(step, result)
    [(job, outcome)] = errors
    assert job == failing and outcome.is_grammar_error and re.search(f"the grammar cannot.*{reason}", outcome.error)
    assert len(tokens_of(neighbour)) == 60


def test_only_the_request_whose_masks_slow_the_steps_down_fails(new_engine, monkeypatch):
    expected = tokens_of(run(new_engine(), PROMPT, max_tokens=9, grammar=JSON))
    clock, compute_mask = threading.local(), LLMatcher.unsafe_compute_mask_ptr

    def slow_once_it_accepts(matcher, *arguments):
        clock.now = getattr(clock, "now", 0) + (0.1 if matcher.is_accepting() else 0)
        compute_mask(matcher, *arguments)

    monkeypatch.setattr(LLMatcher, "unsafe_compute_mask_ptr", slow_once_it_accepts)
    monkeypatch.setattr(masks, "time", SimpleNamespace(monotonic=float, thread_time=lambda: getattr(clock, "now", 0)))
    monkeypatch.setattr(masks, "SLOW_STEP_S", -1)
    engine = new_engine()
    slow, neighbour = (submit(engine, PROMPT, max_tokens=9, grammar=each)[1] for each in (regex("a{4,}"), JSON))
    finish(engine)
    assert len(tokens_of(slow[:-1])) == 4 + 2 and "mask takes over 5 ms" in slow[-1].reason
    assert tokens_of(neighbour) == expected


def test_an_answer_that_exhausts_the_lexer_harms_no_other_answer_with_its_grammar(new_engine, monkeypatch):
    monkeypatch.setattr(llguidance, "LLParserLimits", partial(LLParserLimits, max_lexer_states=2000))
    engine, grammar = new_engine(), regex("y[a-z]{5}|n(ab){5000}")
    kept = engine.executor.grammars.compile("another job", grammar)
    assert (
        "too many states" in run(engine, PROMPT, max_tokens=9, grammar=grammar, logit_bias={ord("n"): 100})[-1].reason
    )
    assert answer(engine, grammar=grammar, logit_bias={ord("y"): 100}) == ("yyyyyy", "stop")
    assert not kept.matcher.is_error()


def test_text_that_no_token_spells_is_the_grammars_error(new_engine, vocabulary):
    engine, described = new_engine(), json.loads(vocabulary.tokenizer_json)
    described["model"]["vocab"]["qq"] = described["model"]["vocab"].pop("q")
    engine.executor.grammars.set_vocabulary(replace(vocabulary, tokenizer_json=json.dumps(described)))
    failed = run(engine, PROMPT, max_tokens=9, grammar=regex("a(qb|qc)"))[-1]
    assert failed.is_grammar_error and not failed.retriable
