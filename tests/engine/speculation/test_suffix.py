"""What the suffix drafter guesses, and whose text it may guess from."""

import pytest

from kvrelay.cache.keys import TokenChain
from kvrelay.cache.manager import KVCacheManager
from kvrelay.engine.sequence import Purpose, State, new_sequence
from kvrelay.engine.speculation import suffix
from kvrelay.engine.speculation.drafter import DraftLimits
from kvrelay.engine.speculation.suffix import SuffixDrafter
from kvrelay.protocol.job import CacheSalt, Job, Sampling
from tests.support.scheduling import FakeWorker, prompt

LIMITS = DraftLimits(tokens=4, streams=1, catch_up_s=1.0, may_search=True)
SECRET = list(b"the secret is 1234")


def stream(tokens, **fields):
    job = Job("job", list(tokens), Sampling(100), **fields)
    return new_sequence(job, Purpose.GENERATE, TokenChain(job.cache_namespace(""), tokens), KVCacheManager(1), 0.0)


def guess(drafter, sequence):
    proposal = drafter.propose(sequence, LIMITS)
    return list(proposal.draft(len(proposal.chances)).tokens) if proposal else []


def answered(drafter, tokens, **fields):
    sequence = stream([0], **fields)
    sequence.tokens.extend(tokens)
    sequence.state = State.DONE
    drafter.release(sequence)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"abc", b""),
        (b"xabc1234 abc5678 xabc", b"1234"),
        (b"ab1234.ab5678,ab", b"5678"),
        (b"ababa", b"baba"),
    ],
    ids=["no match", "the longest", "the latest", "a loop"],
)
def test_it_drafts_what_followed_a_match(text, expected):
    assert bytes(guess(SuffixDrafter(), stream(text))) == expected


def test_any_token_id_is_a_token():
    tokens = [0, 0xD800, 0xDC00, 262_143, 255, 0]
    assert guess(SuffixDrafter(), stream(tokens)) == tokens[1:5]


def test_an_earlier_answer_is_drafted_only_for_its_tenant_and_salt():
    drafter = SuffixDrafter()
    answered(drafter, SECRET, tenant="a")
    answered(drafter, SECRET, tenant="b", cache_salt=CacheSalt("one"))

    def guessed(**fields):
        return guess(drafter, stream(b"what is ", **fields)) == list(b"1234")

    assert guessed(tenant="a") and guessed(tenant="b", cache_salt=CacheSalt("one"))
    assert not (guessed(tenant="c") or guessed(tenant="b") or guessed(tenant="a", cache_salt=CacheSalt("one")))


def test_a_draft_stops_at_the_end_of_an_earlier_answer():
    drafter = SuffixDrafter()
    answered(drafter, SECRET)
    answered(drafter, b"more")
    assert guess(drafter, stream(b"is 12")) == list(b"34")


def test_histories_are_bounded(monkeypatch):
    monkeypatch.setattr(suffix, "HISTORY_TOKENS", 30)
    monkeypatch.setattr(suffix, "MAX_SALTS", 2)
    drafter = SuffixDrafter()
    owners = [{"tenant": "other"}, *({"cache_salt": CacheSalt(salt)} for salt in "abc")]
    for owner in owners:
        answered(drafter, SECRET, **owner)
    answered(drafter, [7] * 28, **owners[3])
    assert [bool(guess(drafter, stream(b"cret", **owners[i]))) for i in (0, 2, 3, 1)] == [True, True, False, False]


def test_a_match_is_followed_when_there_is_no_time_to_search():
    drafter, sequence, hurried = SuffixDrafter(), stream(b"abcdefgh a"), LIMITS._replace(may_search=False)
    assert drafter.propose(sequence, hurried) is None and guess(drafter, sequence) == list(b"bcde")
    sequence.tokens.append(ord("b"))
    assert drafter.propose(sequence, hurried).draft(2).tokens == tuple(b"cd")
    sequence.tokens.append(ord("e"))
    assert drafter.propose(sequence, hurried) is None and guess(drafter, sequence) == list(b"fgh ")


def test_deleting_a_context_forgets_answers_even_those_that_are_running():
    worker, drafter = FakeWorker(), SuffixDrafter()
    worker.scheduler.speculator.drafters.append(drafter)
    worker.submit("ended", prompt(20, 0), 8)
    worker.finish()
    worker.submit("running", prompt(20, 1), 8)
    worker.step()
    ended, running = worker.answers["ended"], worker.answers["running"]
    assert guess(drafter, stream(ended[:4])) == ended[4:]
    worker.command("stop_sharing", {worker.sequence("running").tokens.keys[0]})
    worker.finish()
    assert not guess(drafter, stream(ended[:4])) and not guess(drafter, stream(running[:4]))


def test_chances_follow_the_guesses_even_if_none_is_drafted():
    drafter, chances = SuffixDrafter(), {}
    document = list(range(1000, 1200))
    for name, following in {"quotes": document, "departs": [*range(1000, 1200, 2)]}.items():
        sequence = stream(document, tenant=name)
        for token in following[:60]:
            sequence.tokens.append(token)
            chances[name] = drafter.propose(sequence, LIMITS).chances[0]
    assert chances["quotes"] > 0.97 and chances["departs"] < 0.03
