"""Each edge-case request runs beside a healthy stream, whose tokens must not change."""

import asyncio
import itertools
import math

import pytest

from kvrelay import InvalidRequestError
from kvrelay.api.output_buffer import join_chunks
from kvrelay.api.request import MAX_REQUEST_BYTES
from tests.e2e.conftest import POOL_TOKENS
from tests.support import tiny
from tests.support.clusters import GREEDY, assert_clean, tokens
from tests.support.engines import reference

pytestmark = pytest.mark.xdist_group("shared_server")

MIB = 1 << 20


@pytest.fixture(autouse=True)
async def _healthy_stream(client, tiny_folder):
    prompt, started, over = tiny.prompt(20, "healthy"), asyncio.Event(), asyncio.Event()
    expected = reference(tiny_folder, prompt, max_tokens=200)

    async def keep_streaming():
        while not over.is_set():
            received = ()
            async for chunk in client.stream(prompt, max_tokens=200, **GREEDY):
                received += chunk.token_ids
                started.set()
            assert received == expected

    streaming = asyncio.create_task(keep_streaming())
    await started.wait()
    yield
    over.set()
    await streaming
    await assert_clean(client)


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        *(([1, token], {}, "token_ids") for token in (-1, tiny.VOCAB_SIZE)),
        *(("hi", {"stop_token_ids": [token]}, "stop_token_ids") for token in (-1, tiny.VOCAB_SIZE)),
        *(("hi", {"logit_bias": {token: 1.0}}, "logit_bias") for token in (-1, tiny.VOCAB_SIZE)),
        *(("hi", {"temperature": value}, "temperature") for value in (math.nan, math.inf, -1)),
        ("hi", {"top_p": math.nan}, "top_p"),
        ("hi", {"logit_bias": {5: math.inf}}, "logit_bias[5]"),
        ("hi", {"max_tokens": 0}, "max_tokens"),
        ("hi", {"route": "far"}, "route"),
        ([{"role": "narrator", "content": "hi"}], {}, "messages[0].role"),
    ],
    ids=str,
)
async def test_bad_input_is_refused_by_name(client, prompt, options, field):
    with pytest.raises(InvalidRequestError) as refusal:
        await anext(client.stream(prompt, **options))
    assert refusal.value.field == field and str(refusal.value).startswith(f"{field}: ")


async def test_a_vanishing_temperature_is_greedy(client, tiny_folder):
    assert await tokens(client, [5], max_tokens=9, temperature=1e-40) == reference(tiny_folder, [5], max_tokens=9)


@pytest.mark.parametrize("length", [POOL_TOKENS + 1, tiny.CONTEXT + 1])
async def test_a_prompt_beyond_the_pool_or_the_context_is_refused_with_both_numbers(client, length):
    with pytest.raises(InvalidRequestError, match=f"has {length} tokens.* {POOL_TOKENS}"):
        await client.generate([1] * length)


async def test_an_answer_may_fill_the_limit_but_not_ask_for_more(client):
    with pytest.raises(InvalidRequestError, match=f"max_tokens: 9 .* {POOL_TOKENS - 8} tokens .* {POOL_TOKENS}"):
        await client.generate([1] * (POOL_TOKENS - 8), max_tokens=9)
    assert len(await tokens(client, [1] * (POOL_TOKENS - 8))) == 8


@pytest.mark.slow
async def test_five_mib_pass_each_way(client):
    count = 5 * MIB // len(tiny.LONG_TEXT) + 1
    answer = await client.generate(tiny.LONG_TEXT * count, max_tokens=count, logit_bias={tiny.LONG: 100}, **GREEDY)
    assert answer.usage.prompt_tokens == count + 1 and answer.text == tiny.LONG_TEXT * count


async def test_a_request_above_the_limit_is_refused_with_the_limit(client):
    with pytest.raises(InvalidRequestError, match=f"too large.*{MAX_REQUEST_BYTES}"):
        await client.generate("x" * (MAX_REQUEST_BYTES + 1))
    with pytest.raises(InvalidRequestError, match=f"at least .* {POOL_TOKENS}"):
        await client.generate("x" * 15 * MIB)


async def test_a_template_that_emits_bos_gives_exactly_one(client, tiny_folder):
    prompt = [tiny.BOS, *b"[user]hi[assistant]"]
    answer = await client.generate([{"role": "user", "content": "hi"}], max_tokens=9, **GREEDY)
    assert answer.usage.prompt_tokens == len(prompt)
    assert answer.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=9)


def spelling(tiny_folder, text):
    """Return options under which the output is `text`. A logit bias favours its bytes, and a seed orders them."""
    wanted = tuple(text.encode())
    sampling = {"logit_bias": dict.fromkeys(wanted, 100.0), "temperature": 4.0, "max_tokens": len(wanted)}
    seed = next(seed for seed in range(10**5) if reference(tiny_folder, [5], seed=seed, **sampling) == wanted)
    return sampling | {"seed": seed}


async def test_a_character_across_the_hand_off_is_streamed_whole(client, tiny_folder):
    options = spelling(tiny_folder, "éé")
    chunks = [chunk async for chunk in client.stream([5], route="remote", **options)]
    # Tokens that are waiting together go out as one chunk, so only the characters that each completes are fixed.
    sent = [0, *itertools.accumulate(len(chunk.token_ids) for chunk in chunks)]
    assert [chunk.text for chunk in chunks] == ["é" * (b // 2 - a // 2) for a, b in itertools.pairwise(sent)]
    assert sent[-1] == 4
    assert (await client.generate([5], **options)).text == "éé"


async def test_none_of_a_stop_string_that_spans_three_tokens_is_sent(client, tiny_folder):
    chunks = [chunk async for chunk in client.stream([5], stop="abb", **spelling(tiny_folder, "babba"))]
    whole = join_chunks(chunks)
    assert (whole.text, whole.token_ids, whole.finish_reason) == ("b", (98,), "stop")
