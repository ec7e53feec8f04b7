"""Turns prompts, conversations and contexts into a model's tokens."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvrelay.api.request import Options, Prompt
from kvrelay.api.tokenization.chat import Chat, Conversation, check_messages, count_leading_system
from kvrelay.api.tokenization.chat_template import ChatTemplate, load_templates
from kvrelay.api.tokenization.context_prefix import ContextChat
from kvrelay.api.tokenization.control_tokens import ControlTokens
from kvrelay.api.tokenization.encoding import (
    LiteralEncoder,
    TokenBytes,
    count_at_least,
    load_tokenizer,
    ordinary_tokens,
    shared_start,
    spelling_pattern,
)
from kvrelay.api.tokenization.probing import BARE_TOOL, PROBE, as_probes, numbered
from kvrelay.api.tokenization.template_file import read_templates
from kvrelay.errors import ContextLengthError, InvalidRequestError, ModelError, invalid
from kvrelay.gateway.contexts.content import Content, as_system
from kvrelay.models.config import read_end_tokens
from kvrelay.models.hub import locate
from kvrelay.models.select import select_spec
from kvrelay.protocol.vocabulary import Vocabulary
from kvrelay.settings import Settings

DEFAULT_OPTIONS = Options()


def read_tokenizer(settings: Settings) -> "Tokenizer":
    trusted = settings.trust_remote_code
    templates = read_templates(settings.chat_template) if settings.chat_template else None
    folder = locate(settings.model, settings.revision, weights=False, code=trusted)
    if not settings.tokenizer or settings.tokenizer == settings.model:
        return Tokenizer(folder, trusted, templates=templates)
    try:
        tokenizer_folder = locate(settings.tokenizer, weights=False, code=trusted)
    except ModelError as error:
        raise ModelError(f"--tokenizer {error}") from error
    return Tokenizer(folder, trusted, tokenizer_folder, templates)


class Tokenizer:
    """The model's tokenizer, chat template and length limit. It is safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        trust_code: bool = False,
        tokenizer_folder: Path | None = None,
        templates: dict[str, str] | None = None,
    ) -> None:
        """`tokenizer_folder` and `templates`, which are by name, replace those in the model's `folder`."""
        self.folder = folder
        self.tokenizer_folder = tokenizer_folder or folder
        self.given_templates = templates
        self.spec = spec = select_spec(folder, trust_code)
        self.size = spec.vocab_size
        self.max_positions = spec.max_positions
        self._hf_tokenizer = load_tokenizer(self.tokenizer_folder, trust_code)
        if tokenizer_folder:
            self._check_fits_model()
        self._backend = getattr(self._hf_tokenizer, "backend_tokenizer", None)
        self._template, self._tool_template = load_templates(self._hf_tokenizer, templates)
        self.has_chat_template = self._template.exists
        self.chat_template_source = self._tool_template.source
        """The template that a request with tools gets. Most models have only one."""
        self.shows_tool_calls = self._tool_template.traits.shows_calls
        """Whether the template has a syntax for calls. If not, the model is shown the general form."""
        self._controls = ControlTokens(self._hf_tokenizer, [*dict.fromkeys([self._template, self._tool_template])])
        self.control_tokens = self._controls.by_id
        self._literal = LiteralEncoder(self._hf_tokenizer, self.control_tokens)
        # A chat fine-tune may name its end of turn in the tokenizer alone.
        self.end_tokens = read_end_tokens(folder) | ({self._hf_tokenizer.eos_token_id} - {None})
        added = self._hf_tokenizer.added_tokens_decoder
        self.special_tokens: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self.special_spellings = spelling_pattern(self.special_tokens.values())
        entries = self._hf_tokenizer.get_vocab()
        self.fingerprint = sha256(json.dumps(sorted(entries.items())).encode()).hexdigest()
        self._longest_token = max(map(len, entries))

        words = self._encode("a a")
        self.token_bytes = TokenBytes(self._hf_tokenizer, self.decode, entries.get("a", words[-1]))
        spelt = b"".join(self.token_bytes[token] for token in words)
        self.adds_word_start_space = spelt.startswith(b" ") and not self.decode(words).startswith(" ")
        """SentencePiece starts a text's first word with a space that is not part of the text."""
        self.adds_word_end_space = spelt.endswith(b" ")
        """Some older tokenizers instead end every word with a space, the last one included."""

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The vocabulary for grammars. A tokenizer that is written in Python has none."""
        if not self._backend:
            return None
        return Vocabulary.of(self._backend, self.size, sorted(self.end_tokens))

    def encode(self, prompt: Prompt, limit: int, add_bos: bool = True, options: Options = DEFAULT_OPTIONS) -> list[int]:
        """Return the prompt's tokens, which must be fewer than `limit`. Without `add_bos`, they have no BOS."""
        content: Any = prompt.content
        if not content:
            raise invalid(prompt.field, "is empty")
        if isinstance(content, str):
            tokens = self._encode_text(content, prompt.field, limit, add_bos)
        elif messages := _messages(prompt):
            tokens = self._encode_chat(Chat(messages).with_options(options), limit)
            tokens = tokens if add_bos else self._without_bos(tokens)
        else:
            tokens = content
        return self._checked(tokens, prompt.field, limit)

    def encode_context(self, prompt: Prompt, limit: int, now: int = 0) -> Content:
        """Return what to store for a context. The prompt of every question on it starts with its tokens."""
        now = now or int(time.time())
        if messages := _messages(prompt):
            return Content(self.conversation_prefix(messages, limit, now), messages, now)
        text = prompt.content if isinstance(prompt.content, str) else None
        content = Content(self.encode(prompt, limit), None, now, text=text)
        if text and self.has_chat_template:
            with suppress(InvalidRequestError):  # The context can still be continued as text.
                return content._replace(chat_tokens=self.conversation_prefix(self._as_system(content), limit, now))
        return content

    def text_of(self, context: Content) -> str:
        return self.decode(self._without_bos(context.tokens))

    def encode_after(
        self, context: Content, prompt: Prompt, limit: int, options: Options = DEFAULT_OPTIONS
    ) -> list[int]:
        """Return the tokens of a prompt that follows a context.

        Messages continue its conversation, or take its text as their system message. Other prompts follow its tokens.
        """
        prefix = context.chat_tokens or context.tokens
        if (messages := _messages(prompt)) and (context.messages or context.chat_tokens):
            stored = self._context_chat(context.messages or self._as_system(context), limit, context.created_at)
            return stored.with_question(messages, options, prefix)
        tokens = self.encode(prompt, limit, add_bos=False, options=options)
        before = context.tokens
        if context.messages:
            before = self._context_chat(context.messages, limit, context.created_at).before_text(prefix) or before
        if (total := len(before) + len(tokens)) >= limit:
            raise _too_long(prompt.field, f"with the context, it has {total}", limit)
        return before + tokens

    def prefix_length(self, prompt: Prompt, options: Options, messages: int, tokens: list[int], limit: int) -> int:
        """Return how many of the prompt's `tokens` cover the tools and its first `messages` messages.

        The count ends where the next message's own text starts. Tools that a template puts after that, in a later
        turn, are not covered.
        """
        conversation = _messages(prompt)
        if not conversation or not (messages or options.tools):
            return 0
        if messages >= len(conversation):
            return len(tokens)
        # The later messages keep their shape, because a template may render a turn by what follows it.
        chat = Chat(conversation).with_options(options)
        systems = count_leading_system(conversation)
        changed = [_probed_from(chat, messages)]
        if chat.tools and messages < systems:  # Most templates list the tools after the system message.
            changed.append(replace(_probed_from(chat, systems), tools=[*chat.tools, BARE_TOOL]))
        length = 0
        for other in changed:
            with suppress(InvalidRequestError):
                length = max(length, len(shared_start(tokens, self._tokenize_chat(other, limit))))
        return length

    def encode_literally(self, text: str) -> list[int]:
        """Tokenize part of a message, in which whatever spells a control token is only text."""
        return self._literal.encode([text])

    def around_message(self) -> tuple[list[int], list[int]]:
        """Return the tokens before and after a lone user message's text. With no chat template, that is only a BOS."""
        if not self.has_chat_template:
            first = self._encode("a", special=True)[:1]
            return first if first == [self._hf_tokenizer.bos_token_id] else [], []
        question = Chat(numbered(["user"]), variables={"enable_thinking": False})
        rendered = self._template.render(self._template.fit(question))
        before, shown, after = rendered.partition(PROBE.format(0))
        if not shown:
            raise invalid("document", "the model's chat template leaves out the user's message")
        return self._encode(before), self._encode(after)

    def check_tokens(self, field: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.size:
                raise invalid(field, f"token id {token} is not in the vocabulary, which is 0 to {self.size - 1}")

    def check_length(self, text: str, field: str, limit: int, encode: Callable[[str], list[int]]) -> None:
        """Refuse a text for which `encode` would give far too many tokens, at a cost that `limit` bounds."""
        if (least := count_at_least(text, encode, limit, self._longest_token)) >= limit:
            raise _too_long(field, f"has at least {least}", limit)

    def ordinary_tokens(self) -> dict[int, str]:
        return ordinary_tokens(self._hf_tokenizer)

    def special_among(self, texts: Sequence[str]) -> list[int]:
        """Return the special tokens that are among `texts`. Special tokens never appear in an answer's text."""
        wanted = set(texts)
        return [token for token, text in self.special_tokens.items() if text in wanted]

    def pieces(self, tokens: list[int]) -> list[str]:
        """Return each token as the vocabulary spells it."""
        pieces: list[str] = self._hf_tokenizer.convert_ids_to_tokens(tokens)
        return pieces

    def decode(self, tokens: Sequence[int]) -> str:
        if self._backend:  # The backend gives the same text in a fifth of the time.
            return str(self._backend.decode(tokens, skip_special_tokens=False))
        text: str = self._hf_tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text

    def conversation_prefix(self, messages: Conversation, limit: int, now: int) -> list[int]:
        """Return the tokens that every continuation of these messages starts with."""
        return self._checked(self._context_chat(messages, limit, now).prefix(), "messages", limit)

    def _context_chat(self, messages: Conversation, limit: int, now: int) -> ContextChat:
        return ContextChat(messages, now, partial(self._encode_chat, limit=limit), self._template.with_system_first)

    def _as_system(self, context: Content) -> Conversation:
        return as_system(self.text_of(context))

    def _encode_chat(self, chat: Chat, limit: int) -> list[int]:
        check_messages(chat.messages)
        tokens = self._tokenize_chat(chat, limit)
        self._template_for(chat).check_none_dropped(chat)
        return self._checked(tokens, "messages", limit)

    def _tokenize_chat(self, chat: Chat, limit: int) -> list[int]:
        """Tokenize a conversation. Only the template adds special tokens, BOS included."""
        template = self._template_for(chat)
        chat = chat if chat.now else replace(chat, now=time.time())
        given = template.fit(chat)
        try:
            rendered = template.render(given)
        except InvalidRequestError:
            # A template may refuse a message because it spells a control token, as gpt-oss's does.
            with suppress(InvalidRequestError):
                if parts := self._controls.render_escaped(template, chat, given):
                    return self._encode_parts(parts, limit)
            raise
        self.check_length(rendered, "messages", limit, self._encode)
        parts = self._controls.render_escaped(template, chat, given)
        if parts is None or parts[1::2] == self._controls.spelled_in(rendered):
            return self._encode(rendered)
        return self._encode_parts(parts, limit)

    def _encode_parts(self, parts: list[str], limit: int) -> list[int]:
        self.check_length("".join(parts[::2]), "messages", limit, self.encode_literally)
        return self._literal.encode(parts)

    def _template_for(self, chat: Chat) -> ChatTemplate:
        return self._tool_template if chat.tools else self._template

    def _check_fits_model(self) -> None:
        """Refuse a tokenizer with ids that the model lacks. Added tokens may be beyond it, as in many models' own."""
        optional = self._hf_tokenizer.added_tokens_decoder.keys() - {self._hf_tokenizer.eos_token_id}
        if (highest := max(set(self._hf_tokenizer.get_vocab().values()) - optional, default=0)) >= self.size:
            raise ModelError(
                f"the tokenizer in {self.tokenizer_folder} has token ids up to {highest}, and the model's vocabulary "
                f"ends at {self.size - 1}; --tokenizer should name the one that the model was trained with"
            )

    def _encode_text(self, text: str, field: str, limit: int, add_bos: bool) -> list[int]:
        self.check_length(text, field, limit, self._encode)
        tokens = self._encode(text, special=add_bos)
        # The tokenizer may have put a BOS before text that had its own.
        doubled = (
            add_bos and tokens[:2] == [self._hf_tokenizer.bos_token_id] * 2 and len(tokens) > len(self._encode(text))
        )
        return tokens[1:] if doubled else tokens

    def _encode(self, text: str, special: bool = False) -> list[int]:
        tokens: list[int] = self._hf_tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        return tokens

    def _without_bos(self, tokens: list[int]) -> list[int]:
        return tokens[1:] if tokens[:1] == [self._hf_tokenizer.bos_token_id] else tokens

    def _checked(self, tokens: list[int], field: str, limit: int) -> list[int]:
        if not tokens:
            raise invalid(field, "has no tokens")
        if len(tokens) >= limit:
            raise _too_long(field, f"has {len(tokens)}", limit)
        self.check_tokens(field, tokens)
        return tokens


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    content: Any = prompt.content
    return [message.model_dump(exclude_none=True) for message in content] if prompt.is_chat else []


def _probed_from(chat: Chat, start: int) -> Chat:
    return replace(chat, messages=[*chat.messages[:start], *as_probes(chat.messages[start:])[0]])


def _too_long(field: str, has_count: str, limit: int) -> ContextLengthError:
    problem = f"{has_count} tokens, and the limit for a prompt and its answer together is {limit}"
    return ContextLengthError(f"{field}: {problem}", field)
