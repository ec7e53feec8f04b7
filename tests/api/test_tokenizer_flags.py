"""--chat-template and --tokenizer replace the model's own."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from kvrelay import InvalidRequestError
from kvrelay.api.request import Message, Options, Prompt, Tool
from kvrelay.api.tokenization.template_file import template_text
from kvrelay.api.tokenization.tokenizer import read_tokenizer
from kvrelay.api.update_check import UpdateCheck
from kvrelay.errors import ModelError
from kvrelay.protocol.messages import CheckpointChunk
from kvrelay.settings import Settings
from tests.support import tiny

TEMPLATE = "{% for m in messages %}\n{{ m.role + ' →\n' + m.content }}\n{% endfor %}\n"
NAMED = [
    {"name": "default", "template": TEMPLATE},
    {"name": "tool_use", "template": "{{ tools[0].function.name }}!" + TEMPLATE},
]
FILES = {
    "plain": TEMPLATE.encode(),
    "BOM and CRLF": TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEMPLATE.encode("utf-16"),
    "JSON": json.dumps({"chat_template": TEMPLATE}, indent=2).encode("utf-8-sig"),
    "JSON with several": json.dumps({"bos_token": "<s>", "chat_template": NAMED}).encode(),
}


def read(folder, **settings):
    return read_tokenizer(Settings(model=str(folder), **settings))


def rendered(tokenizer, **options):
    prompt = Prompt("messages", [Message(role="user", content="hi")])
    return tokenizer.decode(tokenizer.encode(prompt, 999, options=Options(**options)))


@pytest.fixture
def bare_folder(tiny_folder, tmp_path):
    """A model's folder with no tokenizer."""
    return shutil.copytree(tiny_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))


@pytest.mark.parametrize("form", FILES)
def test_a_template_is_read_however_it_was_saved_and_its_text_needs_no_file(tiny_folder, tmp_path, form):
    (file := tmp_path / "template").write_bytes(FILES[form])
    assert rendered(read(tiny_folder, chat_template=str(file))) == "user →\nhi\n"
    text = template_text(str(file))
    file.unlink()
    assert rendered(read(tiny_folder, chat_template=text)) == "user →\nhi\n"


def test_a_given_tool_use_template_serves_requests_with_tools(tiny_folder):
    tokenizer = read(tiny_folder, chat_template=json.dumps({"chat_template": NAMED}))
    assert rendered(tokenizer, tools=[Tool(name="clock")]) == "clock!user →\nhi\n"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "nor a readable file: .*No such file"),
        (b"", "holds no Jinja template"),
        (b"{{ 'caf\xe9' }}", "is not text in UTF-8"),
        (b"{{ a }}\n{% for m in messages %}{{ m.content }{% endfor %}", "syntax error on line 2"),
        (b"{{ messages | unheard_of }}", "syntax error on line 1: No filter named 'unheard_of'"),
        (b"{{ .Prompt }}", "syntax error on line 1"),
        (b"{{ prompt }}", "does not show a user's message"),
        (b"{{ raise_exception('never') }}", "fails on a conversation .*: never"),
        (b'{"template": "{{ a }}"}', 'its "chat_template" should be'),
        (b'// saved\n{"chat_template": "{{ messages }}"}', "is not valid JSON"),
    ],
)
def test_a_template_that_cannot_work_stops_the_start(tiny_folder, tmp_path, content, problem):
    file = tmp_path / "template.jinja"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(ModelError, match=f"^--chat-template .*{problem}"):
        read(tiny_folder, chat_template=str(file))


def test_a_model_with_no_tokenizer_takes_the_named_one(tiny_folder, bare_folder):
    with pytest.raises(ModelError, match=r"has no tokenizer.*--tokenizer"):
        read(bare_folder)
    tokenizer = read(bare_folder, tokenizer=str(tiny_folder))
    assert rendered(tokenizer) == "<s>[user]hi[assistant]" and tokenizer.folder == bare_folder
    assert tokenizer.fingerprint == read(tiny_folder).fingerprint
    with pytest.raises(ModelError, match=r"^--tokenizer .* is not a folder"):
        read(bare_folder, tokenizer=str(bare_folder / "missing"))


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tiny_folder, bare_folder):
    tiny.edit_config(bare_folder, vocab_size=tiny.EOS + 1)
    assert read(bare_folder, tokenizer=str(tiny_folder)).size <= tiny.LONG
    tiny.edit_config(bare_folder, vocab_size=200, bos_token_id=1, eos_token_id=2)
    with pytest.raises(ModelError, match="has token ids up to 257, and the model's vocabulary ends at 199"):
        read(bare_folder, tokenizer=str(tiny_folder))


async def check_update(tokenizer, folder):
    async def chunks():
        for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
            yield CheckpointChunk(model_file=file.name, model_file_data=file.read_bytes())
        yield CheckpointChunk(last=True)

    assert [chunk async for chunk in UpdateCheck(tokenizer).checked(chunks())][-1].last


def saved_again(source, folder, template=tiny.TEMPLATE, added=()):
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return folder


async def test_an_update_may_have_the_given_template_or_the_models_own(tiny_folder, tmp_path):
    tokenizer = read(tiny_folder, chat_template=TEMPLATE)
    for template in (TEMPLATE, tiny.TEMPLATE):
        await check_update(tokenizer, saved_again(tiny_folder, tmp_path, template))
    with pytest.raises(InvalidRequestError, match="chat template renders a conversation differently"):
        await check_update(tokenizer, saved_again(tiny_folder, tmp_path, "!" + TEMPLATE))


async def test_an_update_may_have_the_given_tokenizer_or_the_models_own(tiny_folder, bare_folder, tmp_path):
    given = saved_again(tiny_folder, tmp_path / "given", added=["<new>"])
    own, other = saved_again(tiny_folder, tmp_path / "own"), saved_again(tiny_folder, tmp_path / "other", added=["<x>"])
    with_own, without_own = (read(folder, tokenizer=str(given)) for folder in (tiny_folder, bare_folder))
    again = saved_again(given, tmp_path / "again", "{# for training #}" + tiny.TEMPLATE)
    for tokenizer, checkpoint in ((with_own, again), (without_own, again), (with_own, own)):
        await check_update(tokenizer, checkpoint)
    for tokenizer, checkpoint in ((with_own, other), (without_own, own)):
        with pytest.raises(InvalidRequestError, match=r"its token 259 is .* the running one's is '<new>'"):
            await check_update(tokenizer, checkpoint)
