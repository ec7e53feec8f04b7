import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay import Client
from kvrelay.bench.server import SMALL_MODEL, running_server
from tests.support.clusters import SPLIT
from tests.support.engines import transformers_greedy
from tests.support.texts import PASSAGE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [SMALL_MODEL, "distilbert/distilgpt2"])
def test_a_split_cluster_equals_transformers_in_float32(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [(text, tokenizer.encode(text)) for text in ("Once upon a time", f"{PASSAGE} why. {PASSAGE[:500]}")]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Name three rivers."}]
        prompts.append((chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]))

    with running_server(name, ["--dtype=float32", "--pool-tokens=1024"]) as server, Client(server.address) as client:
        for prompt, ids in prompts:
            answer = client.generate(prompt, max_tokens=40, **SPLIT)
            expected = transformers_greedy(model, ids, 40)
            assert answer.choices[0].token_ids == expected
            assert answer.text == tokenizer.decode(
                expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            assert (answer.report.route, answer.report.tokens.kv) == ("remote", len(ids))
