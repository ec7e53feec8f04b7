"""Refuses an update whose tokenizer, chat template or end tokens are not the served model's.

An update replaces only tensors. Weights that were trained with other text settings would give wrong answers.
"""

import asyncio
import json
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvrelay.api.tokenization.encoding import TOKENIZER_FILES, load_tokenizer
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ModelError, UnavailableError, invalid
from kvrelay.models.config import read_end_tokens
from kvrelay.models.hub import read_json
from kvrelay.models.text_files import CONFIG_FILES, MODEL_FILES, TOKENIZER_SETTINGS_FILES, VOCABULARY_FILES
from kvrelay.protocol.messages import CheckpointChunk

MAX_MODEL_FILE_BYTES = 128 << 20
"""The limit on all of one update's tokenizer and config files together."""
SAMPLE_TEXT = "Hello, World! It's 12345.67\n\n  naïve ﬁ café\t你好 😊"
SAMPLE_CHAT = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


class UpdateCheck:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._accepted: dict[str, bytes] = {}
        """The hashes of the last tokenizer that passed. A trainer sends the same one with every checkpoint."""

    async def checked(self, chunks: AsyncIterator[CheckpointChunk]) -> AsyncGenerator[CheckpointChunk, None]:
        """Remove the tokenizer and config files from an upload, and check them before passing on any more weights."""
        size = 0
        is_unchecked = False
        try:
            with tempfile.TemporaryDirectory(prefix="kvrelay-update-") as name:
                folder = Path(name)
                async for chunk in chunks:
                    if chunk.model_file:
                        size += len(chunk.model_file_data)
                        await asyncio.to_thread(_append, folder, chunk, size)
                    if chunk.config is not None:
                        await asyncio.to_thread((folder / "config.json").write_text, chunk.config, "utf-8")
                    if chunk.model_file or chunk.config is not None:
                        is_unchecked = True
                    if is_unchecked and (chunk.data or chunk.last):
                        await asyncio.to_thread(self._check, folder)
                        is_unchecked = False
                    yield CheckpointChunk(chunk.file, chunk.data, chunk.crc32, chunk.config, chunk.last)
        except ModelError as error:
            raise invalid("weights", str(error).replace(f"{folder}/", "").replace(name, "the checkpoint")) from error
        except OSError as error:
            raise UnavailableError(f"the gateway cannot keep the checkpoint's tokenizer: {error}") from error

    def _check(self, folder: Path) -> None:
        tokenizer = self._tokenizer
        hashes = _tokenizer_hashes(folder)
        # With --tokenizer, a trainer may have saved either that one or the one in the model's own folder.
        served = [*dict.fromkeys([tokenizer.tokenizer_folder, tokenizer.folder])]
        if hashes != self._accepted and not any(hashes.items() <= _tokenizer_hashes(one).items() for one in served):
            difference = _tokenizer_difference(served[0], folder, tokenizer)
            if difference and not any(_is_saved_again(own, folder, tokenizer) for own in served[1:]):
                raise ModelError(f"the checkpoint has another tokenizer than the running model: {difference}")
            self._accepted = hashes
        _check_end_tokens(tokenizer.folder, folder, tokenizer.end_tokens)


def _append(folder: Path, chunk: CheckpointChunk, size: int) -> None:
    if chunk.model_file not in MODEL_FILES:
        raise invalid("model_file", f"{chunk.model_file[:80]!r} is not one of: {', '.join(MODEL_FILES)}")
    if size > MAX_MODEL_FILE_BYTES:
        raise ModelError(f"its tokenizer and config files exceed the limit of {MAX_MODEL_FILE_BYTES >> 20} MiB")
    with (folder / chunk.model_file).open("ab") as file:
        file.write(chunk.model_file_data)


def _tokenizer_hashes(folder: Path) -> dict[str, bytes]:
    files = (folder / name for name in MODEL_FILES if name not in CONFIG_FILES)
    return {file.name: sha256(file.read_bytes()).digest() for file in files if file.exists()}


def _check_end_tokens(served: Path, folder: Path, end_tokens: frozenset[int]) -> None:
    """Refuse a config file that adds an end token, or a generation_config.json (which overrides) that drops one."""
    for name in CONFIG_FILES:
        new, old = _end_tokens_in(folder / name), _end_tokens_in(served / name)
        loses_one = name == "generation_config.json" and new and not new >= read_end_tokens(served)
        if new != old and (loses_one or not new <= end_tokens):
            values = f"{sorted(new)!r:.200}, and the running one's end tokens are {sorted(end_tokens)}"
            raise ModelError(f"{name} describes another model: its eos_token_id is {values}")


def _end_tokens_in(file: Path) -> frozenset[int]:
    stated = read_json(file).get("eos_token_id") if file.exists() else None
    tokens = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"eos_token_id in {file.name} should be a token id or a list of them, not {stated!r:.80}")
    return frozenset(tokens)


def _is_saved_again(own: Path, folder: Path, running: Tokenizer) -> bool:
    has_tokenizer = any((own / name).exists() for name in TOKENIZER_FILES)
    return has_tokenizer and not _tokenizer_difference(own, folder, running)


def _tokenizer_difference(served: Path, folder: Path, running: Tokenizer) -> str | None:
    """Compare the tokenizers as loaded, since transformers saves one in many forms. No remote code is run."""
    try:
        old = load_tokenizer(served, trust_code=False)
    except ModelError:
        # The tokenizer needs its repository's code, so only the files can be compared.
        old_hashes, hashes = _tokenizer_hashes(served), _tokenizer_hashes(folder)
        changed = (name for name in VOCABULARY_FILES if name in hashes and hashes[name] != old_hashes.get(name))
        return next((f"its {name} differs" for name in changed), None)
    return _difference(old, _load_completed(served, folder), running)


def _load_completed(served: Path, folder: Path) -> Any:
    """Load the update's tokenizer, with the served model's files in place of those that it lacks."""
    has_vocabulary = any((folder / name).exists() for name in VOCABULARY_FILES)
    borrowed = ["config.json", *TOKENIZER_SETTINGS_FILES, *([] if has_vocabulary else VOCABULARY_FILES)]
    own = [name for name in MODEL_FILES if name not in CONFIG_FILES]
    with tempfile.TemporaryDirectory(dir=folder) as completed:
        for file in [*(served / name for name in borrowed), *(folder / name for name in own)]:
            if file.exists():
                shutil.copyfile(file, Path(completed, file.name))
        try:
            return load_tokenizer(Path(completed), trust_code=False)
        except ModelError as error:
            raise ModelError(str(error).replace(completed, "the checkpoint")) from error


def _difference(old: Any, new: Any, running: Tokenizer) -> str | None:
    old_texts, texts = ({token: text for text, token in one.get_vocab().items()} for one in (old, new))
    if changed := texts.items() ^ old_texts.items():
        token = min(changed)[0]
        shown = [f"{one[token]!r:.80}" if token in one else "missing" for one in (texts, old_texts)]
        return f"its token {token} is {shown[0]}, and the running one's is {shown[1]}"
    if new.eos_token_id not in {old.eos_token_id, None, *running.end_tokens}:
        return f"its eos_token is {new.eos_token!r:.80}, and the running one's is {old.eos_token!r:.80}"
    if _splitting(new) != _splitting(old):
        return "it splits text into other tokens"
    # With --chat-template, a trainer may have saved either that one or the tokenizer's own.
    known = [template for template in (old.chat_template, running.given_templates) if template]
    samples = [_sample_chat(old, template) for template in known]
    if new.chat_template and known and _sample_chat(new, new.chat_template) not in samples:
        return "its chat template renders a conversation differently"
    return None


def _splitting(tokenizer: Any) -> tuple[list[int], object]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges") if backend else None
    return tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False), merges


def _sample_chat(tokenizer: Any, templates: str | dict[str, str]) -> str | None:
    try:
        source = templates if isinstance(templates, str) else templates["default"]
        options = {"tokenize": False, "add_generation_prompt": True, "strftime_now": lambda _: "today"}
        return str(tokenizer.apply_chat_template(SAMPLE_CHAT, chat_template=source, **options))
    except Exception:  # A template is a program, and may fail in any way.
        return None
