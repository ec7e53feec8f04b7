"""Finds the tokens that only a chat template may write, and keeps a caller's text from spelling them."""

import re
from collections.abc import Sequence
from typing import Any

from kvrelay.api.tokenization.chat import Chat
from kvrelay.api.tokenization.chat_template import ChatTemplate
from kvrelay.api.tokenization.encoding import spelling_pattern
from kvrelay.api.tokenization.escaping import Escaper
from kvrelay.api.tokenization.probing import ARGUMENT, PROBE, RESULT, numbered, tool_round

CLOSING_TAG = re.compile(r"</([\w:]+)>")


class ControlTokens:
    """The special tokens, and added ones that a template writes, such as DeepSeek's role markers or <tool_call>."""

    def __init__(self, tokenizer: Any, templates: Sequence[ChatTemplate]) -> None:
        turns = [template.sample(Chat(numbered(["user", "assistant", "user"]))) for template in templates]
        rounds = [template.sample(tool_round()) for template in templates]
        sources = "".join(template.source for template in templates)
        written = "".join([sources, *turns, *rounds])
        added = tokenizer.added_tokens_decoder
        # A tokenizer written in Python may name a special token without flagging it.
        special = {token.content for token in added.values() if token.special} | set(tokenizer.all_special_tokens)
        self.by_id: dict[int, str] = {
            index: token.content
            for index, token in added.items()
            if token.content in special or (_is_bracketed(token.content) and token.content in written)
        }
        self._spellings = spelling_pattern(self.by_id.values())

        # A model writes tags such as </think> in its answers, and its template looks for them in the history.
        # Only pairs of tags qualify, and no pair that marks a turn or a tool's result.
        between_turns = "".join(_between(sample, PROBE.format(1), PROBE.format(2)) for sample in turns)
        before_results = "".join(_between(sample, ARGUMENT, RESULT) for sample in rounds)
        known = "".join([written, *(token.content for token in added.values())])
        names = set(CLOSING_TAG.findall(known)) - {"system", "user", "assistant"}
        pairs = [(f"<{name}>", f"</{name}>") for name in names if f"<{name}>" not in before_results]
        answer_tags = [
            tag for pair in pairs if not any(tag in special or tag in between_turns for tag in pair) for tag in pair
        ]
        self._escaper = Escaper(self.by_id.values(), answer_tags, written + "".join(self.by_id.values()))

    def render_escaped(self, template: ChatTemplate, chat: Chat, given: Chat) -> list[str] | None:
        """Return parts for `LiteralEncoder` whose control tokens are all the template's own.

        `given` is the chat as `fit` returned it. The result is None if nothing in it could start a control token.
        """
        escaped = template.fit(chat, self._escaper)
        if escaped == given:
            return None
        return list(map(self._escaper.undo, self._spellings.split(template.render(escaped))))

    def spelled_in(self, text: str) -> list[str]:
        return self._spellings.findall(text)


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _is_bracketed(spelling: str) -> bool:
    """Distinguish markup from the whitespace and words that some tokenizers also have as added tokens."""
    return len(spelling) > 2 and spelling[0] in "<[" and spelling[-1] in ">]"
