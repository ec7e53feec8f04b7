import random
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from kvrelay.api.output_buffer import join_chunks
from kvrelay.api.request import Message, Prompt
from kvrelay.api.tokenization.detokenizer import Detokenizer, TextRules
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import InvalidRequestError, ModelError
from kvrelay.protocol.job import Sampled
from tests.support import tiny


@pytest.fixture(scope="module")
def by_bytes(tiny_folder):
    return Tokenizer(tiny_folder)


@pytest.fixture(scope="module")
def by_pieces(tmp_path_factory):
    """Like Llama 2's: a space belongs to the next word and is dropped at the start, and rare characters are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("pieces")
    tiny.config_for("llama").save_pretrained(folder)
    tiny.save_tokenizer(tokenizer, folder)
    return Tokenizer(folder)


def chunks(tokenizer, tokens, stop=(), last="length", chat=False):
    text, sent = Detokenizer(0, tokenizer, TextRules(tokenizer, stop, chat)), []
    for index, token in enumerate(tokens):
        chunk, _ = text.push_all([Sampled(token, last if index == len(tokens) - 1 else None, -1.0)])
        if chunk:
            sent.append(chunk)
            if chunk.finish_reason:
                return sent
    raise AssertionError("the choice never finished")


def test_pieces_of_any_bytes_join_to_the_whole_decoding(by_bytes):
    chance = random.Random(0)
    for _ in range(300):
        answer = b"".join(chance.choices([c.encode() for c in "a é€😀\ufffd"] + [b"\xe2", b"\x80"], k=8))
        sent = chunks(by_bytes, list(answer))
        assert "".join(chunk.text for chunk in sent) == answer.decode(errors="replace")


def test_a_completion_keeps_its_first_space_and_those_after_special_tokens(by_pieces):
    a, b = by_pieces.encode(Prompt("prompt", "a b"), 99)
    whole = join_chunks(chunks(by_pieces, [b, tiny.BOS, a, *"😀é".encode(), b]))
    assert (whole.text, whole.logprobs[0].text) == (" b a😀é b", " b")


def test_a_chat_drops_the_word_start_space_of_sentencepiece_only(by_pieces, by_bytes):
    a, b = by_pieces.encode(Prompt("prompt", "a b"), 99)
    whole = join_chunks(chunks(by_pieces, [tiny.BOS, b, a], chat=True))
    assert whole.text == "b a"
    assert [(one.token_bytes, one.text_offset) for one in whole.logprobs[1:]] == [(b"b", 0), (b" a", 1)]
    assert join_chunks(chunks(by_bytes, list(b" b"), chat=True)).text == " b"


def test_words_that_end_with_their_space_are_joined_as_the_tokenizer_would(tmp_path):
    pieces = ["<s>", "</s>", "a", "b", "a</w>", "b</w>"]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [], end_of_word_suffix="</w>")
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    tiny.config_for("llama").save_pretrained(tmp_path)
    tiny.save_tokenizer(tokenizer, tmp_path)
    assert "a" + join_chunks(chunks(Tokenizer(tmp_path), [2, 5, 4])).text == tokenizer.decode([4, 2, 5, 4]) == "a ab a"


@pytest.mark.parametrize("kind", ["by_bytes", "by_pieces"])
@pytest.mark.parametrize("unit", ["\ufffd".encode(), b"\x80", b"\xe2"])
def test_an_answer_of_broken_characters_streams(request, kind, unit):
    sent = chunks(request.getfixturevalue(kind), list(unit * 20))
    assert "".join(chunk.text for chunk in sent[:-1]) in ("\ufffd" * 18, "\ufffd" * 19)


@pytest.mark.parametrize("kind", ["by_bytes", "by_pieces"])
def test_logprobs_have_each_tokens_bytes_and_the_offset_of_its_character(request, kind):
    whole = join_chunks(chunks(request.getfixturevalue(kind), [*"a€".encode(), tiny.BOS, 0xE2, *b"bc"]))
    assert whole.text == "a€\ufffdbc"
    assert b"".join(one.token_bytes for one in whole.logprobs) == "a€<s>".encode() + b"\xe2bc"
    assert [one.text_offset for one in whole.logprobs] == [0, 1, 1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize(
    ("answer", "stop", "shown", "reason"),
    [
        ("hi<s>user more", "<s>user", "hi", "stop"),
        ("hi\n</s>\n<s>user", "\n</s>\n<s>", "hi", "stop"),
        ("hi<s>usual user", "<s>user", "hiusual user", "length"),
        ("a<s>b", "s", "ab", "length"),
        ("a<s>b", "ab", "", "stop"),
    ],
)
def test_a_stop_may_include_special_tokens(by_bytes, answer, stop, shown, reason):
    whole = join_chunks(chunks(by_bytes, by_bytes.encode(Prompt("prompt", answer), 99, add_bos=False), [stop]))
    assert (whole.text, whole.finish_reason) == (shown, reason)
    assert bytes(token for token in whole.token_ids if token < 256) == shown.encode()
    assert [one.text_offset for one in whole.logprobs if one.token_id < 256] == list(range(len(shown)))


def test_a_stop_may_end_with_the_end_of_text_or_span_a_word_start_space(by_bytes, by_pieces):
    assert join_chunks(chunks(by_bytes, [*b"hi.", tiny.EOS], [".</s>"], last="stop")).text == "hi"
    a, b = by_pieces.encode(Prompt("prompt", "a b"), 99)
    assert join_chunks(chunks(by_pieces, [a, tiny.BOS, b, a], ["<s>b"])).text == " a"


@pytest.mark.parametrize(
    ("answer", "stop", "shown", "reason"),
    [
        ("one END two", ["END"], "one ", "stop"),
        ("aaab", ["aab"], "a", "stop"),
        ("x€y", ["€"], "x", "stop"),
        ("abcd", ["bc", "abc"], "", "stop"),
        ("one EN two", ["END"], "one EN two", "length"),
        ("one EN", ["END"], "one EN", "length"),
        ("one END", ["END"], "one ", "stop"),
    ],
)
def test_neither_the_text_nor_the_tokens_of_a_stop_string_are_sent(by_bytes, answer, stop, shown, reason):
    sent = chunks(by_bytes, list(answer.encode()), stop)
    assert "".join(chunk.text for chunk in sent) == shown
    assert bytes(token for chunk in sent for token in chunk.token_ids) == shown.encode()
    assert [len(chunk.logprobs) for chunk in sent] == [len(chunk.token_ids) for chunk in sent]
    assert sent[-1].finish_reason == reason


def test_a_cut_character_does_not_spoil_the_bytes_before_it(by_pieces):
    assert "".join(chunk.text for chunk in chunks(by_pieces, [*"😀".encode(), 0xE2])) == "😀\ufffd"


def test_a_stop_token_is_listed_but_not_shown(by_bytes):
    sent = chunks(by_bytes, list(b"hi."), last="stop")
    assert [(chunk.text, chunk.token_ids) for chunk in sent] == [("h", (104,)), ("i", (105,)), ("", (46,))]


@pytest.mark.parametrize("content", ["hi", "<s>hi", [Message(role="user", content="hi")]], ids=str)
def test_a_prompt_starts_with_exactly_one_bos(by_bytes, content):
    tokens = by_bytes.encode(Prompt("prompt", content), 99)
    assert tokens[0] == tiny.BOS and tokens.count(tiny.BOS) == 1


def test_a_model_without_a_template_or_a_tokenizer_says_so(tmp_path):
    tiny.random_model().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tiny.save(tiny.random_model(), tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequestError, match="no chat template"):
        Tokenizer(tmp_path).encode(Prompt("messages", [Message(role="user", content="hi")]), 99)


@pytest.mark.parametrize(("stop", "logprob"), [((), None), ((), -1.0), (("a b", "€€"), -1.0)])
@pytest.mark.parametrize("kind", ["by_bytes", "by_pieces"])
def test_tokens_that_come_together_give_what_they_would_one_at_a_time(request, kind, stop, logprob):
    tokenizer, chance = request.getfixturevalue(kind), random.Random(0)
    parts = [list(c.encode()) for c in "a b€😀"] + [[0xE2], [tiny.BOS], [258], [261], [262]]
    for _ in range(300):
        tokens = [token for part in chance.choices(parts, k=12) for token in part if token < tokenizer.size]
        samples = [*(Sampled(token, None, logprob) for token in tokens[:-1]), Sampled(tokens[-1], "length", logprob)]
        text, sent = Detokenizer(0, tokenizer, TextRules(tokenizer, stop)), []
        while not (sent and sent[-1].finish_reason):
            chunk, taken = text.push_all(samples[: chance.randint(1, 6)])
            sent += [chunk] if chunk else []
            del samples[:taken]
        expected = join_chunks(chunks(tokenizer, tokens, stop))
        assert join_chunks(sent) == (expected if logprob else replace(expected, logprobs=()))
