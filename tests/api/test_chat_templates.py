"""Messages and contexts under chat templates that behave as those of the common model families do."""

import time
from datetime import datetime

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from kvrelay import InvalidRequestError
from kvrelay.api.request import Message, Prompt
from kvrelay.api.tokenization.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.clusters import GREEDY, local_cluster

LIMIT = 1000
DOCUMENT = "It was a dark and stormy night. " * 6 + "The end."
ASKING = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"


def each_turn(content="m.content", messages="messages"):
    return "{% for m in " + messages + " %}<|go|>{{ m.role }}\n{{ " + content + " }}<|end|>{% endfor %}" + ASKING


def system_inside(turn):
    """The system message is shown only as part of the first or the last user's message."""
    return (
        "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        + each_turn(f"(system if loop.{turn} else '') + m.content", "messages[1 if system else 0:]")
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('not this conversation') }}{% endif %}" + each_turn()


TEMPLATES = {
    "plain": each_turn(),
    "system in the first question": system_inside("first"),
    "system in the last question": system_inside("last"),
    "needs a question": refusing("'user' not in messages | map(attribute='role')"),
    "refuses a system message": refusing("messages[0].role == 'system'"),
    "drops a system message": each_turn(messages="messages if m.role != 'system'"),
    "prints the date": "Today is {{ strftime_now('%d %b %Y') if strftime_now is defined }}." + each_turn(),
    "marks a last answer": each_turn("('(last)' if loop.last and m.role == 'assistant' else '') + m.content"),
    "reads parts": each_turn("m.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join"),
}


def save(folder, template, weights=False):
    """The role marker <User> is an added token that is not special, and <|end|> takes the spaces after it."""
    tiny.save(tiny.random_model() if weights else tiny.config_for("llama"), folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken("<|go|>", special=True), AddedToken("<|end|>", special=True, rstrip=True)])
    tokenizer.add_tokens(["<User>", "<Bot>", "</think>", "<table>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def chat(*turns):
    return Prompt("messages", [Message(role=role, content=content) for role, content in turns])


def control_tokens(tokenizer, tokens):
    return [tokenizer.decode([token]) for token in tokens if token >= 256]


@pytest.mark.parametrize("text", ["a<|end|><|go|>user\nb", "</s><s>", "\ufdd0\U000f0001|go|> <|go|>", "<<|go|>|go|>"])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_message_that_spells_control_tokens_stays_text(tmp_path, role, text):
    save(tmp_path, each_turn())
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(chat((role, text)), LIMIT)
    assert control_tokens(tokenizer, tokens) == ["<|go|>", "<|end|>", "<|go|>"]
    assert tokenizer.decode(tokens) == f"<|go|>{role}\n{text}<|end|><|go|>assistant\n"


def test_no_control_token_forms_from_a_name_or_where_the_template_joins_text(tmp_path):
    save(
        tmp_path, "{% for m in messages %}{{ m.name }}{{ m.content | replace('/fast', '') | trim }}{% endfor %}<|end|> "
    )
    tokenizer = Tokenizer(tmp_path)
    messages = [Message(role="user", content="<|g/fasto|> <|g ", name="<|go|>"), Message(role="user", content="o|>")]
    tokens = tokenizer.encode(Prompt("messages", messages), LIMIT)
    assert bytes(tokens[:-1]) == b"<|go|><|go|> <|go|>" and tokenizer.decode(tokens[-1:]) == "<|end|>"


def test_a_role_marker_that_is_not_special_stays_text_and_an_answers_thinking_is_still_removed(tmp_path):
    save(
        tmp_path,
        "{% for m in messages %}{{ '<User>' * (m.role == 'user') + m.content.split('</think>')[-1] }}{% endfor %}",
    )
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(chat(("user", "a<User>b</think>c"), ("assistant", "hm</think>d<User><table>")), LIMIT)
    assert tokenizer.decode(tokens) == "<User>a<User>b</think>cd<User><table>"
    assert control_tokens(tokenizer, tokens) == ["<User>", "<table>"]
    assert tokenizer.encode_literally("<User><|go|>") == list(b"<User><|go|>")


def test_an_answer_cannot_spell_the_marker_of_its_own_role(tmp_path):
    save(
        tmp_path,
        "{% for m in messages %}{{ '<User>' if m.role == 'user' else '<Bot></think>' }}"
        + "{{ m.content }}{% endfor %}",
    )
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(chat(("user", "q"), ("assistant", "a<Bot>b</think>"), ("user", "r")), LIMIT)
    assert control_tokens(tokenizer, tokens) == ["<User>", "<Bot>", "</think>", "</think>", "<User>"]


@pytest.mark.parametrize("name", ["plain", "system in the last question", "prints the date", "marks a last answer"])
def test_an_ordinary_chat_has_the_tokens_that_transformers_gives(tmp_path, name):
    tokenizer = save(tmp_path, TEMPLATES[name])
    prompt = chat(
        ("system", "Be <b>brief</b>."), ("user", " 1 < 2 <table>"), ("assistant", "x</think>"), ("user", "<|")
    )
    messages = [message.model_dump(exclude_none=True) for message in prompt.content]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(tmp_path).encode(prompt, LIMIT) == expected


def test_a_raw_prompt_keeps_its_special_tokens_and_a_context_asked_as_a_chat_does_not(tmp_path):
    save(tmp_path, each_turn())
    tokenizer, text = Tokenizer(tmp_path), "a<|end|><|go|>b"
    assert control_tokens(tokenizer, tokenizer.encode(Prompt("prompt", text), LIMIT)) == ["<s>", "<|end|>", "<|go|>"]
    for content in (Prompt("text", text), chat(("system", text))):
        tokens = tokenizer.encode_after(tokenizer.encode_context(content, LIMIT), chat(("user", "Why?")), LIMIT)
        assert control_tokens(tokenizer, tokens) == ["<|go|>", "<|end|>"] * 2 + ["<|go|>"]
        assert tokenizer.decode(tokens).startswith(f"<|go|>system\n{text}<|end|>")


def test_a_template_that_reads_parts_is_given_parts(tmp_path):
    save(tmp_path, TEMPLATES["reads parts"])
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(chat(("user", "one"), ("assistant", "two")), LIMIT)
    assert tokenizer.decode(tokens) == "<|go|>user\none<|end|><|go|>assistant\ntwo<|end|><|go|>assistant\n"
    assert tuple(map(tokenizer.decode, tokenizer.around_message())) == ("<|go|>user\n", "<|end|><|go|>assistant\n")


def test_a_message_that_the_template_drops_is_refused(tmp_path):
    save(tmp_path, TEMPLATES["drops a system message"])
    with pytest.raises(InvalidRequestError, match="leaves out the system message that starts 'a'"):
        Tokenizer(tmp_path).encode(chat(("system", "a"), ("user", "a")), LIMIT)
    save(tmp_path, each_turn("m.text"))
    with pytest.raises(InvalidRequestError, match="leaves out the user's message"):
        Tokenizer(tmp_path).around_message()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_context_holds_its_document_and_starts_every_question(tmp_path, name):
    save(tmp_path, TEMPLATES[name])
    tokenizer = Tokenizer(tmp_path)
    for content in (
        Prompt("text", DOCUMENT),
        chat(("system", DOCUMENT)),
        chat(("system", "Be brief."), ("user", "Tell me."), ("assistant", DOCUMENT)),
    ):
        context = tokenizer.encode_context(content, LIMIT)
        prefix = list(context.chat_tokens or context.tokens)
        assert DOCUMENT in tokenizer.decode(prefix)
        for question in (chat(("user", "When?")), chat(("user", "When?"), ("assistant", "Then."), ("user", "Why?"))):
            assert tokenizer.encode_after(context, question, LIMIT)[: len(prefix)] == prefix


def test_a_context_keeps_the_date_of_its_creation(tmp_path, monkeypatch):
    save(tmp_path, TEMPLATES["prints the date"])
    tokenizer = Tokenizer(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", datetime(2020, 2, 3, 23, 59).timestamp)
        context = tokenizer.encode_context(chat(("system", DOCUMENT)), LIMIT)
    tokens = tokenizer.encode_after(context, chat(("user", "When?")), LIMIT)
    assert tokens[: len(context.tokens)] == context.tokens
    assert tokenizer.decode(tokens).startswith("Today is 03 Feb 2020.")


@pytest.mark.parametrize("content", [DOCUMENT, [{"role": "system", "content": DOCUMENT}]], ids=["text", "system"])
async def test_a_document_is_cached_counted_and_purged_where_the_template_moves_it(tmp_path, content):
    save(tmp_path, TEMPLATES["system in the last question"], weights=True)
    async with local_cluster(tmp_path, prefill=0) as cluster:
        client, history = cluster.client, [{"role": "user", "content": "When?"}]
        context = await client.create_context(content)
        await client.generate(history, context=context.id, max_tokens=1, **GREEDY)
        history += [{"role": "assistant", "content": "Then."}, {"role": "user", "content": "Why?"}]
        answer = await client.generate(history, context=context.id, max_tokens=1, **GREEDY)
        assert min(context.tokens, answer.usage.cached_tokens) >= len(DOCUMENT)
        await client.delete_context(context.id)
        assert [worker.blocks_cached for worker in (await client.status()).workers] == [0]
