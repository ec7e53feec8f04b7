"""Loads a model's tokenizer, and converts between text, token ids and bytes."""

import copy
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import CONFIG_MAPPING, AutoTokenizer, LlamaTokenizer, PreTrainedConfig, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvrelay.errors import ModelError
from kvrelay.models.hub import read_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
WINDOW_CHARACTERS = 16_384
"""A text that may be too long is counted this many characters at a time."""
CUT_TOKENS = 4
"""A cut between two windows may add this many tokens, besides those of the text next to it."""
BYTES_PER_TOKEN = 4
"""A text with up to this many bytes for each token of the limit is tokenized without being counted first."""


def load_tokenizer(folder: Path, trust_code: bool) -> Any:
    # Given no files, transformers builds an empty tokenizer rather than failing.
    if not trust_code and not any((folder / name).exists() for name in TOKENIZER_FILES):
        expected = ", ".join(TOKENIZER_FILES)
        raise ModelError(f"{folder} has no tokenizer: expected one of {expected}; --tokenizer may name another folder")
    try:
        # Where mistral-common is installed, transformers would pick its tokenizer, which has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder,
            config=_config_of_unknown_type(folder, trust_code),
            trust_remote_code=trust_code,
            mistral_format=False,
        )
        # DeepSeek's byte-level tokenizers name LlamaTokenizer, which transformers 5.17 rebuilds as SentencePiece.
        if type(tokenizer).__name__ == "LlamaTokenizer" and _is_byte_level(folder / "tokenizer.json"):
            return TokenizersBackend.from_pretrained(folder)
        if type(tokenizer) is TokenizersBackend and _lost_word_start(tokenizer, folder):
            return LlamaTokenizer.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise ModelError(f"cannot load the tokenizer in {folder}: {error}") from error
    return tokenizer


def ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the spelling of each token that is not an added one."""
    added = tokenizer.added_tokens_decoder
    return {token: text for text, token in tokenizer.get_vocab().items() if token not in added}


def _config_of_unknown_type(folder: Path, trust_code: bool) -> PreTrainedConfig | None:
    """Return a generic config if transformers has no class for the folder's model, as for `brumby`.

    AutoTokenizer would build the same, but with a warning that the model is not supported.
    """
    raw_config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    model_type = raw_config.get("model_type")
    if model_type is None or model_type in CONFIG_MAPPING or (trust_code and raw_config.get("auto_map")):
        return None
    return PreTrainedConfig.from_dict({"model_type": model_type, "tokenizer_class": raw_config.get("tokenizer_class")})


def _is_byte_level(file: Path) -> bool:
    return file.exists() and (read_json(file).get("decoder") or {}).get("type") == "ByteLevel"


def _lost_word_start(tokenizer: Any, folder: Path) -> bool:
    """Whether converting tokenizer.model left out the space before a text's first word, as transformers 5.17 does."""
    if (folder / "tokenizer.json").exists() or not getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False):
        return False
    from sentencepiece import SentencePieceProcessor  # Only a folder of this kind needs the library.

    original = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    return bool(original.encode("a") != tokenizer.encode("a", add_special_tokens=False))


def spelling_pattern(spellings: Collection[str]) -> re.Pattern[str]:
    """Return a pattern whose one group matches the longest of these strings.

    It is shaped as a trie, so a search costs about the same for a thousand reserved tokens as for ten.
    """

    def branches(endings: list[str]) -> str:
        if len(endings) == 1:
            return re.escape(endings[0])
        by_letter = groupby(filter(None, endings), key=lambda ending: ending[0])
        options = [re.escape(letter) + branches([ending[1:] for ending in same]) for letter, same in by_letter]
        return f"(?:{'|'.join(options)}){'?' if '' in endings else ''}"

    return re.compile(f"({branches(sorted(set(spellings))) if spellings else '(?!)'})")


def shared_start(one: list[int], other: list[int]) -> list[int]:
    return one[: next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))]


def count_at_least(text: str, encode: Callable[[str], list[int]], limit: int, longest_token: int) -> int:
    """Return a lower bound on the text's tokens, and stop counting once it reaches `limit`.

    Tokenizing takes about a second and 100 MiB for each MiB, so a text far beyond the limit must not be tokenized.
    """
    if (least := len(text) // longest_token) >= limit:
        return least
    if len(text) <= BYTES_PER_TOKEN * limit and len(text.encode()) <= BYTES_PER_TOKEN * limit:
        return least
    size = max(WINDOW_CHARACTERS, 8 * longest_token)
    count = 0
    for start in range(0, len(text), size):
        window = text[start : start + size]
        # A cut can split a token into many, so the tokens next to each cut are not counted.
        near_cuts = len(encode(window[:longest_token])) + len(encode(window[-longest_token:])) + CUT_TOKENS
        count += max(0, len(encode(window)) - near_cuts)
        if count >= limit:
            break
    return count


class LiteralEncoder:
    """Tokenizes text in which whatever spells a control token is only text."""

    def __init__(self, tokenizer: Any, control_tokens: Collection[int]) -> None:
        self._hf_tokenizer = tokenizer
        self._added = {
            token: added for token, added in tokenizer.added_tokens_decoder.items() if token in control_tokens
        }
        self._ids = {added.content: token for token, added in self._added.items()}
        # This is a copy because the options belong to the tokenizer, not to a call, and other threads are using it.
        self._backend: Any = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        self._placeholder = f"<{secrets.token_hex(16)}>"
        if self._backend:
            self._backend.add_special_tokens([added.content for added in self._added.values() if not added.special])
            self._backend.add_tokens([AddedToken(self._placeholder, normalized=False)])
            self._backend.encode_special_tokens = True
            self._backend.no_truncation()
            self._backend.no_padding()

    def encode(self, parts: Sequence[str]) -> list[int]:
        """Tokenize `parts`, which alternate between text and real control tokens, and start and end with text."""
        texts, controls = list(parts[::2]), [self._ids[spelling] for spelling in parts[1::2]]
        for index, control in enumerate(controls):
            if self._added[control].lstrip:
                texts[index] = texts[index].rstrip()
            if self._added[control].rstrip:
                texts[index + 1] = texts[index + 1].lstrip()
        tokens = []
        for index, run in enumerate(self._encode_runs(texts)):
            tokens += self._spell_out(run) + controls[index : index + 1]
        return tokens

    def _encode_runs(self, texts: list[str]) -> list[list[int]]:
        if not self._backend:
            return [
                self._hf_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts
            ]
        # The texts are encoded as one, because SentencePiece adds a space to a text that comes first.
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([self._placeholder.join(texts)], add_special_tokens=False)
        placeholder = self._backend.token_to_id(self._placeholder)
        runs: list[list[int]] = [[]]
        for token in encoding.ids:
            if token == placeholder:
                runs.append([])
            else:
                runs[-1].append(token)
        return runs

    def _spell_out(self, run: list[int]) -> list[int]:
        """Replace control tokens with their characters. A Unigram model finds them in plain text, like any piece."""
        found = (self._added.keys() & run) - {self._hf_tokenizer.unk_token_id}
        if not found:
            return run
        letters = {token: self._hf_tokenizer.convert_tokens_to_ids(list(self._added[token].content)) for token in found}
        return [letter for token in run for letter in letters.get(token, [token])]


class TokenBytes(dict[int, bytes]):
    """Maps a token id to the bytes that it adds to the middle of a text. Entries are computed on first use."""

    def __init__(self, tokenizer: Any, decode: Callable[[Sequence[int]], str], letter: int) -> None:
        """`letter` is an ordinary token. Others are decoded between two of it, because decoders trim a text's ends."""
        self._hf_tokenizer = tokenizer
        self._decode = decode
        self._letter = letter
        self._before = decode([letter])
        self._after = decode([letter, letter]).removeprefix(self._before)

    def __missing__(self, token: int) -> bytes:
        framed = self._decode([self._letter, token, self._letter])
        text = framed.removeprefix(self._before).removesuffix(self._after)
        whole = text and BROKEN_CHARACTER not in text
        self[token] = exact = text.encode() if whole else self._from_piece(token, text)
        return exact

    def _from_piece(self, token: int, text: str) -> bytes:
        """Read the bytes from the vocabulary's entry, since decoding replaces or drops part of a character."""
        piece = self._hf_tokenizer.convert_ids_to_tokens(token) or b""  # A model may have more ids than its tokenizer.
        if isinstance(piece, bytes):  # Tokenizers that are built on tiktoken return bytes.
            return piece
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if BYTE_OF_LETTER.keys() >= set(piece):
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        return piece.encode("latin-1") if not text and len(piece) == 1 and ord(piece) < 256 else text.encode()
