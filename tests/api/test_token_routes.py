"""/tokenize and /detokenize."""

import json

from tests.support import agents, real_templates, tiny
from tests.support.clusters import local_cluster
from tests.support.http import fetch


async def post(cluster, path, **body):
    return await fetch(cluster.url + path, json.dumps(body).encode())


async def test_text_becomes_tokens_and_back(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        _, found = await post(cluster, "/tokenize", model="tiny", prompt="hi", return_token_strs=True)
        tokens = [tiny.BOS, *b"hi"]
        assert found == {"count": 3, "max_model_len": tiny.CONTEXT, "tokens": tokens, "token_strs": ["<s>", "h", "i"]}
        assert await post(cluster, "/detokenize", tokens=tokens) == (200, {"prompt": "<s>hi"})
        assert await post(cluster, "/detokenize", tokens=[]) == (200, {"prompt": ""})
        for prompt in ("", "longer than the model takes " * 50):
            _, found = await post(cluster, "/tokenize", prompt=prompt, add_special_tokens=False)
            assert found["tokens"] == list(prompt.encode())

        messages = [{"role": "user", "content": "hi"}]
        for path, body, param in [
            ("/tokenize", {}, "prompt"),
            ("/tokenize", {"prompt": "hi", "messages": messages}, "messages"),
            ("/tokenize", {"prompt": "hi", "continue_final_message": True}, "continue_final_message"),
            ("/tokenize", {"messages": messages, "add_special_tokens": True}, "add_special_tokens"),
            ("/tokenize", {"messages": messages, "chat_template": "{{ 1 }}"}, "chat_template"),
            ("/detokenize", {"tokens": [tiny.VOCAB_SIZE]}, "tokens"),
            ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
            ("/detokenize", {"tokens": [1], "model": "other"}, "model"),
        ]:
            status, refusal = await post(cluster, path, **body)
            assert (status, refusal["error"]["param"]) == (404 if param == "model" else 400, param)


async def test_messages_get_the_tokens_that_transformers_gives_them(tmp_path):
    reference = real_templates.tokenizer("qwen3")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": agents.WEATHER_SCHEMA}}]
    question = [{"role": "user", "content": "hi"}]
    begun = [*question, {"role": "assistant", "content": "Well"}]
    async with local_cluster(agents.scripted_reasoner(tmp_path), prefill=0) as cluster:
        for messages, options, variables in [
            (question, {"add_generation_prompt": True, "tools": tools}, {"enable_thinking": False}),
            (question, {"add_generation_prompt": False}, {}),
            (begun, {"add_generation_prompt": False, "continue_final_message": True}, {}),
        ]:
            _, found = await post(cluster, "/tokenize", messages=messages, chat_template_kwargs=variables, **options)
            assert found["tokens"] == reference.apply_chat_template(messages, **options, **variables)["input_ids"]
