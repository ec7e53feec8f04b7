import itertools
import json

import pytest

from kvrelay.bench.load.traces import parse_trace
from kvrelay.bench.load.workload import PromptGenerator, Request, poisson, scaled
from kvrelay.errors import InvalidRequestError

HEADING = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
FIRST, SECOND = "2025-03-01 23:59:59.5000000,300,40\n", "2025-03-02 00:00:01.7500000,1200,7\n"


def shared(first, second):
    return next(place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


def mooncake(*rows):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows)


def bailian(*rows):
    return mooncake(*rows).replace("{", '{"chat_id": 0, "parent_chat_id": -1, "type": "text", "turn": 1, ')


@pytest.mark.parametrize(
    "text",
    [
        HEADING + FIRST + SECOND,
        HEADING + SECOND + FIRST,
        (HEADING + FIRST + SECOND).replace(",", ";"),
        (HEADING + FIRST + SECOND).replace(",", "\t"),
        (HEADING + FIRST + SECOND).replace(",", " , "),
        "Monday's traffic,,\n\n" + HEADING + FIRST + ",,\n" + SECOND + "\n\n",
        HEADING + FIRST + "\N{BOM}" + HEADING + SECOND,
        ',generated_tokens,"context tokens",Timestamp\n'
        '0,40.0,"300",2025-03-01T23:59:59.5Z\n1,7,1200,2025-03-02 01:00:01.75+01:00',
    ],
)
def test_azure_traces_load_alike_however_they_were_saved(text):
    assert parse_trace(text, "t") == [Request(300, 40, 0.0), Request(1200, 7, 2.25)]


@pytest.mark.parametrize(
    "text",
    [
        BURSTGPT + "10,m,300,40,340,API log\n11,m,80,0,80,API log\n12.25,m,1200,7,1207,Conversation log\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n5.0,,3,m,300,40\n7.25,s,1,m,1200,7",
        VIDUR + "0.0,300,40\n2.25,1200,7\n",
        VIDUR + "2.5e-01,300.0,40.0\n2.5,1200,7\n",
    ],
)
def test_burstgpt_and_vidur_traces_are_in_seconds_and_failed_requests_are_left_out(text):
    assert parse_trace(text, "t") == [Request(300, 40, 0.0), Request(1200, 7, 2.25)]


def test_a_bailian_trace_is_in_seconds_and_blocks_of_16():
    first, second = parse_trace(bailian((0.5, 40, 5, [1, 2, 3]), (3.0, 70, 9, [1, 2, 4, 5, 6])), "t")
    assert second == Request(70, 9, 2.5, (1, 2, 4, 5, 6), 16)
    assert shared(*map(PromptGenerator(2**31).make, (first, second))) == 32


def test_no_more_of_a_trace_is_read_than_is_asked_for():
    assert len(parse_trace(itertools.chain([VIDUR], itertools.repeat("1,2,3\n")), "t", 5)) == 5


def test_a_mooncake_trace_is_in_milliseconds_and_may_be_cut_short():
    text = mooncake((1000, 600, 5, [7, 8]), (3500, "20", 9.0)) + "damaged"
    assert parse_trace(text, "t", 2) == [Request(600, 5, 0.0, (7, 8), 512), Request(20, 9, 2.5, (), 512)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "t has no requests"),
        (HEADING, "t has no requests"),
        ("[\n{}]", "t is a JSON list"),
        (FIRST, "t, line 1: should be Azure's heading"),
        (HEADING + FIRST + "59:59.5,3,4", "line 3: TIMESTAMP should be like .* not '59:59.5'"),
        (HEADING + "2025-03-01,3,4", "line 2: TIMESTAMP"),
        (HEADING + "\n" + SECOND.replace("1200", "1,200"), "line 3: has 4 cells under a heading of 3"),
        (HEADING + SECOND.replace("1200", "1.000"), "line 2: ContextTokens should be a whole number"),
        (HEADING + SECOND.replace(",7", ",-7"), "line 2: GeneratedTokens"),
        (HEADING + SECOND[:-3], "line 2: has 2 cells"),
        (mooncake((0, 1, 1)) + '{"timestamp": 1, "inp', "line 2: is not JSON"),
        (VIDUR + "# a comment\n#N/A,1,1\n1,1,1", "line 3: arrived_at .* not '#N/A'"),
        (VIDUR + "nan,1,1", "line 2: arrived_at should be a number of seconds"),
        (BURSTGPT + '"1,5",m,1,1,2,x', "line 2: Timestamp should be a number of seconds"),
        (mooncake((0, 1, 1)) + bailian((0, 1, 1)), "line 2: is in Qwen-Bailian's form"),
        (mooncake((0, 1)), "line 1: .*output_length"),
        (mooncake((0, -1, 1)), "line 1: .*input_length"),
        (mooncake((float("nan"), 1, 1)), "line 1: timestamp"),
        (mooncake((0, 32, 1, [1, 2])), "line 1: has 2 hash_ids, but 32 tokens make 1"),
    ],
)
def test_a_bad_trace_is_refused_with_the_line_and_the_cause(text, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_trace(text, "t")


@pytest.mark.parametrize("scale", [1, 0.5, 0.03, 2])
def test_scaled_prompts_share_what_the_trace_says(scale):
    trace = parse_trace(mooncake((0, 1500, 9, [1, 2, 3]), (500, 1100, 0, [1, 2, 4]), (900, 700, 9, [-5, 2**70])), "t")
    requests, prompts = scaled(trace, scale, 4), PromptGenerator(2**31)
    first, second, other = map(prompts.make, requests)
    assert [len(first), len(second), len(other)] == [round(length * scale) for length in (1500, 1100, 700)]
    assert (shared(first, second), shared(first, other)) == (round(1024 * scale), 0)
    assert (requests[1].at_s, requests[1].output_tokens) == (2, 1)
    assert shared(first, PromptGenerator(2**31).make(requests[0])) == 0


def test_requests_without_blocks_share_nothing():
    prompts = PromptGenerator(2**31)
    assert shared(prompts.make(Request(50, 1)), prompts.make(Request(50, 1))) == 0


def test_poisson_arrivals_keep_their_pattern_at_every_rate():
    slow, fast = ([request.at_s for request in poisson([Request(1, 1)] * 1000, rate, 3)] for rate in (2, 8))
    assert slow[0] == 0 and slow[-1] == pytest.approx(500, abs=3)
    assert fast == pytest.approx([at / 4 for at in slow])
