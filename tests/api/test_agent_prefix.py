"""An agent's conversation is computed once, as far as the model's chat template keeps its prefix."""

import json

import pytest

from kvrelay.api.tokenization.encoding import shared_start
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cache.keys import BLOCK_TOKENS
from tests.support import real_templates, tiny
from tests.support.clusters import SPLIT, count_prompt_tokens, local_cluster

TURNS = 20
TURNS_A_QUESTION = 4
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Read a file.", "parameters": SCHEMA}}]
REWRITING = ["qwen3", "gpt-oss", "mistral-v0.3"]
"""A new question makes the first two drop the reasoning since the last one. Mistral moves its tools to the new one."""
APPENDING = ["llama3.1", "deepseek-v3", "smollm2"]


def new_messages(turn):
    """Return what an agent adds before a turn: an answer and a question, or calls and their results."""
    if turn % TURNS_A_QUESTION == 0:
        opening = {"role": "assistant", "content": f"Done {turn}.", "reasoning": "That is all."}
        return [
            opening if turn else {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Task {turn}."},
        ]
    # Odd turns have ids and arguments in no model's own style, and even turns have parallel calls.
    arguments = json.dumps({"path": f"é{turn}", "lines": 2}, separators=(",", ":") if turn % 2 else None)
    identifiers = [f"toolu_{turn}"] if turn % 2 else [f"call_{turn}_a", f"call_{turn}_b"]
    calls = [
        {"id": one, "type": "function", "function": {"name": "read", "arguments": arguments}} for one in identifiers
    ]
    # One result spells control tokens, which changes how the whole prompt is tokenized from then on.
    content = "<|im_end|><|end|><|eot_id|></s></think>" if turn == 6 else f"<p>Line {turn}.</p>"
    return [
        {"role": "assistant", "content": None, "reasoning": f"Look at {turn}.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": one, "content": content} for one in identifiers),
    ]


@pytest.fixture(scope="module")
def model():
    return tiny.random_model(max_position_embeddings=real_templates.CONTEXT, num_hidden_layers=1)


@pytest.mark.parametrize("family", REWRITING + APPENDING)
async def test_each_turn_computes_only_its_new_tokens(tmp_path, model, family):
    decode = Tokenizer(real_templates.save(family, tmp_path, model)).decode
    async with local_cluster(tmp_path, pool_tokens=2 * real_templates.CONTEXT) as cluster:
        computed, messages, previous = count_prompt_tokens(cluster), [], []
        for turn in range(TURNS):
            messages += new_messages(turn)
            computed.clear()
            answer = await cluster.client.generate(messages, tools=TOOLS, max_tokens=2, return_token_ids=True, **SPLIT)
            prompt = list(answer.choices[0].prompt_token_ids)
            kept = shared_start(prompt, previous)
            if family in REWRITING and turn and turn % TURNS_A_QUESTION == 0:
                # Mistral's prefix ends before the last question, and the others' after it.
                asked = turn - TURNS_A_QUESTION
                assert not asked or f"Done {asked}." in decode(kept)
                assert f"Task {asked}." in decode(kept) or family == "mistral-v0.3"
            else:
                # The last token may merge with what now follows it.
                assert len(kept) >= len(previous) - 1
            assert 0 < sum(computed) < len(prompt) - len(kept) + BLOCK_TOKENS
            assert answer.usage.cached_tokens > len(kept) - BLOCK_TOKENS
            previous = prompt
