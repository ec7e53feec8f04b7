"""Tokenizers in the forms that models come with, and the cost of refusing a long text."""

import io
import json
import logging
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer
from transformers.models.auto import tokenization_auto

from kvrelay.api.margins.prompts import Prompts
from kvrelay.api.request import Message, Prompt, Question
from kvrelay.api.tokenization.encoding import load_tokenizer
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ContextLengthError
from tests.support import tiny

SENTENCES = ["the cat sat on the mat", "a dog ate a bone", "hello there, said the dog to the cat"]


def edit_tokenizer_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_with_only_tokenizer_model_loads(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny.VOCAB_SIZE,
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    tiny.config_for("llama").save_pretrained(tmp_path)
    tokenizer, text = Tokenizer(tmp_path), "the dog sat 😀"
    tokens = tokenizer.encode(Prompt("prompt", text), 99, add_bos=False)
    assert tokens == sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    assert b"".join(tokenizer.token_bytes[token] for token in tokens) == f" {text}".encode()


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_text(tmp_path):
    """transformers 5.17 garbles such a tokenizer's text, and later versions do not."""
    tiny.save(tiny.config_for("llama"), tmp_path)
    edit_tokenizer_config(tmp_path, tokenizer_class="LlamaTokenizerFast", legacy=True)
    assert Tokenizer(tmp_path).encode(Prompt("prompt", "a b\n€"), 99) == [tiny.BOS, *"a b\n€".encode()]


def test_a_mistral_model_keeps_its_own_tokenizer_where_mistral_common_is_installed(tmp_path, monkeypatch):
    tiny.save(tiny.config_for("mistral"), tmp_path)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        tokenization_auto, "_use_mistral_format", lambda *_, mistral_format, **__: mistral_format is None
    )
    tokens = Tokenizer(tmp_path).encode(Prompt("messages", [Message(role="user", content="hi")]), 99)
    assert tokens == [tiny.BOS, *b"[user]hi[assistant]"]


def test_a_unigram_model_does_not_find_a_special_token_in_a_message(tmp_path):
    pieces = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "▁</s>a")]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tiny.config_for("llama").save_pretrained(tmp_path)
    tiny.save_tokenizer(tokenizer, tmp_path)
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode_literally("a</s>")
    assert tokenizer.decode(tokens) == "a</s>" and 2 not in tokens


def test_a_tokenizer_written_in_python_keeps_messages_as_text_and_gives_bytes(tmp_path):
    tiny.config_for("llama", vocab_size=400).save_pretrained(tmp_path)
    ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>").save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, trust_code=True)
    *text, end = tokenizer.encode(Prompt("messages", [Message(role="user", content="a</s>€")]), 99)
    assert [tokenizer.token_bytes[token] for token in text] == [bytes([byte]) for byte in "a</s>€".encode()]
    assert tokenizer.control_tokens[end] == "</s>"


@pytest.fixture(scope="module")
def wordy_folder(tmp_path_factory):
    """Its tokens are 1 to 128 characters long, so a text's length says little about its number of tokens."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*SENTENCES, "-" * 128], trainer)
    folder = tmp_path_factory.mktemp("wordy")
    tiny.config_for("llama", vocab_size=1000).save_pretrained(folder)
    tiny.save_tokenizer(tokenizer, folder)
    return folder


LIMIT = 10_000
HUGE = "zq " * 400_000
SYSTEM = Prompt("messages", [Message(role="system", content="Be brief.")])
PATHS = {
    "prompt": lambda v: v.encode(Prompt("prompt", HUGE), LIMIT),
    "chat": lambda v: v.encode(Prompt("messages", [Message(role="user", content=HUGE)]), LIMIT),
    "many messages": lambda v: v.encode(Prompt("messages", [Message(role="user", content=HUGE[:3000])] * 400), LIMIT),
    "context": lambda v: v.encode_context(Prompt("text", HUGE), LIMIT),
    "chat context": lambda v: v.encode_context(Prompt("messages", [Message(role="system", content=HUGE)]), LIMIT),
    "after a context": lambda v: v.encode_after(v.encode_context(SYSTEM, LIMIT), Prompt("prompt", HUGE), LIMIT),
    "document": lambda v: Prompts(v, Question(document=HUGE, question="Why?"), LIMIT, 1),
    "question": lambda v: Prompts(v, Question(document="So.", question=HUGE), LIMIT, 1),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_text_far_too_long_is_refused_after_work_that_the_limit_bounds(wordy_folder, monkeypatch, path):
    tokenizer, tokenized = Tokenizer(wordy_folder), []
    for kind, name in ((type(load_tokenizer(wordy_folder, False)), "__call__"), (Tokenizer, "encode_literally")):

        def counting(self, text, encode=getattr(kind, name), **options):  # noqa: B008
            tokenized.append(len(text))
            return encode(self, text, **options)

        monkeypatch.setattr(kind, name, counting)
    with pytest.raises(ContextLengthError, match=rf"has at least \d+ tokens.* {LIMIT}"):
        PATHS[path](tokenizer)
    assert 0 < sum(tokenized) < 4 * LIMIT


def test_a_cut_through_a_very_long_token_is_not_counted(tiny_folder):
    tokens = Tokenizer(tiny_folder).encode(Prompt("prompt", "a" + tiny.LONG_TEXT * 20), 23)
    assert tokens == [tiny.BOS, *b"a", *[tiny.LONG] * 20]


def test_a_long_text_that_just_fits_is_accepted(wordy_folder):
    tokenizer = Tokenizer(wordy_folder)
    prompt = Prompt("prompt", "".join(random.Random(0).choices(["-" * 128, "-" * 1000, " there", "😀"], k=500)))
    tokens = tokenizer.encode(prompt, 10**9)
    assert tokenizer.encode(prompt, len(tokens) + 1) == tokens
    with pytest.raises(ContextLengthError, match=f"has {len(tokens)} tokens"):
        tokenizer.encode(prompt, len(tokens))


def test_a_family_that_transformers_lacks_loads_its_tokenizer_without_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    tiny.edit_config(tiny.save(tiny.random_model("qwen3"), tmp_path), model_type="brumby")
    caplog.clear()
    assert load_tokenizer(tmp_path, False).encode("a") == [tiny.BOS, ord("a")]
    assert not caplog.text
