"""Builds the content of a context's next version: its tokens, and the segments that compact them."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from kvrelay.api.limits.length import LengthLimit
from kvrelay.api.request import MAX_ITEMS, MESSAGES, AppendOptions, Prompt, ReplaceOptions, check, check_count
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cache.recipe import TAIL_TOKENS, plan_segments
from kvrelay.cache.segments import segments_within
from kvrelay.errors import invalid
from kvrelay.gateway.contexts.content import Compaction, Content, as_system, count_shared
from kvrelay.results import ContextKind

APPENDABLE: dict[ContextKind, tuple[str, ...]] = {
    "text": ("text",),
    "system": ("text", "messages"),
    "messages": ("messages",),
    "tokens": ("tokens",),
    "unknown": ("text", "tokens"),
}


@dataclass(frozen=True)
class ContextEncoder:
    """Tokenizing takes time, so call the methods off the event loop."""

    tokenizer: Tokenizer
    limit: LengthLimit

    def first(self, identifier: str, prompt: Prompt, ratio: float | None) -> Content:
        content = self.tokenizer.encode_context(prompt, self.limit.tokens(is_compacted=ratio is not None))
        if ratio is None:
            return content
        return self._planned(content, Compaction(identifier, ratio), 0)

    def after(self, old: Content, prompt: Prompt, options: ReplaceOptions) -> Content:
        """An append encodes the whole content again, so the tokens do not depend on where it was cut."""
        if isinstance(options, AppendOptions):
            prompt = self._joined(old, prompt, options.on_new_line)
        limit = self.limit.tokens(is_compacted=old.compaction is not None)
        # A template may print the date, and a new date would change the context's first tokens.
        content = self.tokenizer.encode_context(prompt, limit, old.created_at)
        if not old.compaction:
            return content
        return self._planned(content, old.compaction, count_shared(old.tokens, content.tokens))

    def _planned(self, content: Content, old: Compaction, shared_tokens: int) -> Content:
        # Both forms of a text have these segments. A template that trims the text may make the chat form the shorter.
        length = min(len(content.tokens), len(content.chat_tokens or content.tokens))
        kept = segments_within(old.segments, min(shared_tokens, length - TAIL_TOKENS))
        segments = plan_segments(length, old.ratio, self.tokenizer.max_positions, kept)
        is_unchanged = segments == kept == old.segments
        return content._replace(compaction=old if is_unchanged else replace(old, segments=segments, loss=None))

    def _joined(self, old: Content, prompt: Prompt, on_new_line: bool) -> Prompt:
        field, added = prompt.field, prompt.content
        if not added:
            raise invalid(field, "is empty")
        kind = "text" if isinstance(added, str) else "messages" if prompt.is_chat else "tokens"
        if kind not in APPENDABLE[old.kind]:
            wanted = " or ".join(APPENDABLE[old.kind])
            raise invalid(field, f"this context takes {wanted}, not {kind}; append {wanted}, or replace its content")
        if isinstance(added, str):
            text = old.messages[0]["content"] if old.messages else old.text or self.tokenizer.text_of(old)
            needs_break = on_new_line and not text.endswith("\n") and not added.startswith("\n")
            text += f"\n{added}" if needs_break else added
            return Prompt(field, check(MESSAGES, as_system(text)) if old.messages else text)
        earlier: list[Any] = check(MESSAGES, old.messages, field) if old.messages else old.tokens
        joined = earlier + added
        if old.messages:
            check_count(field, joined, MAX_ITEMS)
        return Prompt(field, joined)
