"""Formats whose markers are special tokens, through real workers, the detokenizer and the client."""

import json

import pytest

from tests.support import real_templates, tiny
from tests.support.clusters import local_cluster

PARAMETERS = {"properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"], "additionalProperties": False}
QUESTION = [{"role": "user", "content": "How warm is it?"}]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "favourites"), [("gpt-oss", ["<|end|>", "<|call|>"]), ("mistral-3.5", ["[/THINK]"])]
)
async def test_a_required_call_is_streamed_without_markers_and_can_be_sent_back(tmp_path, family, favourites):
    model = tiny.random_model(max_position_embeddings=real_templates.CONTEXT)
    # A random model would hardly ever end its reasoning, or choose the format's own stop token.
    bias = dict.fromkeys(real_templates.tokenizer(family).convert_tokens_to_ids(favourites), 30)
    options = {
        "tools": [{"name": "temperature", "parameters": PARAMETERS}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "logit_bias": bias,
        "seed": 1,
        "max_tokens": 400,
    }
    async with local_cluster(real_templates.save(family, tmp_path, model)) as cluster:
        chunks = [chunk async for chunk in cluster.client.stream(QUESTION, **options)]
        [choice] = (await cluster.client.generate(QUESTION, **options)).choices
        [call] = choice.tool_calls
        result = {"role": "tool", "content": "20", "tool_call_id": call.id}
        history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        [second] = (await cluster.client.generate(history, **options)).choices

    assert (choice.text, choice.finish_reason, call.name) == ("", "tool_calls", "temperature")
    assert json.loads(call.arguments) in ({"unit": "C"}, {"unit": "F"})
    assert "".join(part.arguments for chunk in chunks for part in chunk.tool_calls) == call.arguments
    assert not any(chunk.text for chunk in chunks)
    assert second.finish_reason == "tool_calls"
