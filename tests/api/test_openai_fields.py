"""The fields of OpenAI's requests and answers that depend on the tokenizer, and those that ask for nothing."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvrelay import InvalidRequestError
from kvrelay.api.openai.requests import parse_chat, parse_completion
from tests.support import tiny
from tests.support.clusters import local_cluster
from tests.support.http import fetch

HELLO = 259
MESSAGES = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
NOTHING_ASKED = {
    "add_generation_prompt": True,
    "bad_words": [],
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1.0,
    "min_tokens": 0,
    "priority": 0,
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
    "request_id": "mine",
    "return_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": False,
    "use_beam_search": False,
    "verbosity": "medium",
}


def test_fields_that_ask_for_nothing_are_accepted():
    history = [MESSAGES[0] | {"name": "", "reasoning_content": "", "tool_calls": [], "provider_specific_fields": {}}]
    chat = parse_chat({"messages": history, "add_special_tokens": False} | NOTHING_ASKED)
    text = parse_completion({"prompt": "hi", "add_special_tokens": True} | NOTHING_ASKED)
    assert (chat, text) == (parse_chat({"messages": MESSAGES}), parse_completion({"prompt": "hi"}))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"bad_words": ["no"]}, "bad_words"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "response_format"),
        ({"structured_outputs": {"json": 1}}, "structured_outputs.json"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": [1, 2]}, "seed"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [TOOL, {"function": {"name": "a b"}}]}, "tools[1].function.name"),
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        ({"tools": [TOOL] * 513}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any", "tools": [TOOL]}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [TOOL]}, "tool_choice"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "messages[0].tool_calls[0].function"),
        ({"model": "m" * 1025}, "model"),
        ({"messages": [MESSAGES[0] | {"name": "n" * 257}]}, "messages[0].name"),
        ({"messages": [dict.fromkeys(map(str, range(33)))]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 8000}] * 5}, "messages"),
    ],
)
def test_a_field_that_asks_for_something_or_is_too_large_is_refused_by_name(fields, named):
    with pytest.raises(InvalidRequestError) as refusal:
        parse_chat({"messages": MESSAGES} | fields)
    assert refusal.value.field == named


async def test_text_and_logprobs_of_a_sentencepiece_model_in_both_routes(tmp_path):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", "▁", "▁Hello", "a"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tiny.scripted_model([*b"]", HELLO, *"€!".encode(), tiny.BOS, *b"usr"]).save_pretrained(tmp_path)
    tiny.save_tokenizer(tokenizer, tmp_path)

    async with local_cluster(tmp_path, prefill=0) as cluster:

        async def choice(route, **body):
            body |= {"temperature": 0, "stop": "<s>us"}
            return (await fetch(f"{cluster.url}/v1/{route}", json.dumps(body).encode()))[1]["choices"][0]

        chat = await choice("chat/completions", messages=MESSAGES, logprobs=True, top_logprobs=20)
        text = await choice("completions", prompt="]", logprobs=20)
        over_grpc = (await cluster.client.generate("]", temperature=0, logprobs=0, max_tokens=5)).choices[0]

    assert (chat["message"]["content"], text["text"], text["finish_reason"]) == ("Hello€!", " Hello€!", "stop")
    tokens = chat["logprobs"]["content"]
    assert [token["token"] for token in tokens] == ["Hello", r"\xe2", r"\x82", r"\xac", "!"]
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode() == "Hello€!"
    assert all(token["top_logprobs"][0]["bytes"] == token["bytes"] for token in tokens)
    logprobs = text["logprobs"]
    assert logprobs["tokens"] == [" Hello", r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "!"]
    assert logprobs["text_offset"] == [0, 6, 6, 6, 7] == [one.text_offset for one in over_grpc.logprobs]
    assert [top[token] for top, token in zip(logprobs["top_logprobs"], logprobs["tokens"], strict=True)] == logprobs[
        "token_logprobs"
    ]
    assert b"".join(one.token_bytes for one in over_grpc.logprobs).decode() == " Hello€!"
