"""Renders messages with a model's chat template, so that each reaches the prompt and stays text."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from kvrelay.api.tokenization.encoding import spelling_pattern
from kvrelay.errors import InvalidRequestError, invalid

Conversation = Sequence[dict[str, str]]

PROBE = "7309458{:05}8549037"
"""This stands for a message's content while a template is examined. No filter changes digits."""
PROBES = re.compile(r"7309458(\d{5})8549037")
DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
CLOSING_TAG = re.compile(r"</([\w:]+)>")
ESCAPE = "\ufdd0"
"""Unicode reserves this code point for a program's internal use."""
PRIVATE_USE = 0xF0000


class ChatTemplate:
    """A model's chat template, whose behaviour is learnt by rendering samples. Several threads may use it."""

    def __init__(self, tokenizer: Any) -> None:
        self._hf_tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        source = templates.get("default", "") if isinstance(templates, dict) else templates
        # transformers lets no function into a template, so each call for the date becomes a variable.
        self._date_formats = [date_format for _, date_format in DATE_CALL.findall(source)]
        self._source = DATE_CALL.sub(lambda call: f"kvrelay_dates[{self._date_formats.index(call[2])}]", source)
        self.source: str = source
        self.exists = bool(source)
        self._roles_with_parts: set[str] = set()
        self._find_content_forms()
        self._keeps_system = self._keeps_order(["system", "user", "assistant", "user"])
        self._keeps_two_systems = self._keeps_order(["system", "system", "user"])

        sample = self._sample(["user", "assistant", "user"])
        added = tokenizer.added_tokens_decoder
        # A tokenizer written in Python may name a special token without flagging it.
        special = {token.content for token in added.values() if token.special} | set(tokenizer.all_special_tokens)
        self.control_tokens: dict[int, str] = {
            index: token.content
            for index, token in added.items()
            if token.content in special
            or (_is_bracketed(token.content) and (token.content in source or token.content in sample))
        }
        """These are the special tokens, and added ones that the template writes, such as DeepSeek's role markers."""
        self._spellings = spelling_pattern(self.control_tokens.values())
        openers = dict.fromkeys([ESCAPE, *(spelling[0] for spelling in self.control_tokens.values())])
        self._escapes = [(opener, ESCAPE + chr(PRIVATE_USE + index)) for index, opener in enumerate(openers)]
        # A model writes tags such as </think> in its answers, and its template looks for them in the history.
        between_turns = sample.partition(PROBE.format(1))[2].partition(PROBE.format(2))[0]
        # Only pairs of tags qualify, and no pair that marks a turn.
        known = "".join([source, sample, *(token.content for token in added.values())])
        names = set(CLOSING_TAG.findall(known)) - {"system", "user", "assistant"}
        pairs = [(f"<{name}>", f"</{name}>") for name in names]
        self._answer_tags = [
            tag for pair in pairs if not any(tag in special or tag in between_turns for tag in pair) for tag in pair
        ]

    def render(self, messages: Conversation, generation_prompt: bool = True, now: float = 0, **variables: Any) -> str:
        """Return what `apply_chat_template` gives. A template that prints the date gets `now`, if that is set."""
        if not self.exists:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        conversation = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if message["role"] in self._roles_with_parts
            else message
            for message in messages
        ]
        moment = datetime.fromtimestamp(now) if now else datetime.now()
        variables["kvrelay_dates"] = [moment.strftime(date_format) for date_format in self._date_formats]
        try:
            return str(
                self._hf_tokenizer.apply_chat_template(
                    conversation,
                    chat_template=self._source,
                    tokenize=False,
                    add_generation_prompt=generation_prompt,
                    **variables,
                )
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise invalid("messages", f"the model's chat template refused them: {error!s:.500}") from error

    def check_none_dropped(self, messages: Conversation, generation_prompt: bool) -> None:
        sample = self._sample([message["role"] for message in messages], generation_prompt)
        shown = set(map(int, PROBES.findall(sample)))
        for index, message in enumerate(messages if sample else ()):
            if index not in shown and message["content"].strip():
                raise invalid(
                    "messages",
                    f"the model's chat template leaves out the {message['role']} message that starts "
                    f"{message['content'][:40]!r}",
                )

    def split_if_forged(
        self, rendered: str, messages: Conversation, generation_prompt: bool, now: float
    ) -> list[str] | None:
        """Guard against control tokens that a message spells. `rendered` is the rendering of `messages`.

        Return None if the template wrote them all. Otherwise return parts for `LiteralEncoder` that keep only its own.
        """
        escaped = [self._escape_message(message) for message in messages]
        if escaped == list(messages):
            return None
        parts = self._spellings.split(self.render(escaped, generation_prompt, now))
        if parts[1::2] == self._spellings.findall(rendered):
            return None
        return list(map(self._unescape, parts))

    def with_system_first(self, messages: Conversation) -> Conversation:
        """Rearrange leading system messages, where the template would refuse, drop or move them.

        A context's document has to stay at the start of every conversation, or its KV cache is never reused.
        """
        count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        if count and not self._keeps_system and count < len(messages) and messages[count]["role"] == "user":
            return [_merged(messages[: count + 1]), *messages[count + 1 :]]
        if count > 1 and not self._keeps_two_systems:
            return [_merged(messages[:count]), *messages[count:]]
        return messages

    def _escape_message(self, message: dict[str, str]) -> dict[str, str]:
        escaped = dict(message)
        for field in message.keys() - {"role"}:
            escaped[field] = self._escape(message[field])
        if message["role"] == "assistant":
            for tag in self._answer_tags:
                if tag in message["content"]:
                    escaped["content"] = escaped["content"].replace(self._escape(tag), tag)
        return escaped

    def _escape(self, text: str) -> str:
        """Hide each character that could start a control token, so none forms where a template cuts or joins text."""
        for character, escape in self._escapes:
            text = text.replace(character, escape)
        return text

    def _unescape(self, text: str) -> str:
        for character, escape in reversed(self._escapes):
            text = text.replace(escape, character)
        return text

    def _find_content_forms(self) -> None:
        """Give a role's content as a list of parts if the template shows it only in that form."""
        for role, roles in (
            ("user", ["user"]),
            ("system", ["system", "user"]),
            ("assistant", ["user", "assistant", "user"]),
        ):
            probe = PROBE.format(roles.index(role))
            if probe not in self._sample(roles):
                self._roles_with_parts.add(role)
                sample = self._sample(roles)
                if probe not in sample or repr(probe) in sample:
                    self._roles_with_parts.remove(role)

    def _keeps_order(self, roles: list[str]) -> bool:
        return list(map(int, PROBES.findall(self._sample(roles)))) == list(range(len(roles)))

    def _sample(self, roles: Iterable[str], generation_prompt: bool = True) -> str:
        """Render a conversation of numbered probes. The result is empty if the template refuses it."""
        probes = [{"role": role, "content": PROBE.format(at)} for at, role in enumerate(roles)]
        try:
            return self.render(probes, generation_prompt)
        except InvalidRequestError:
            return ""


def _is_bracketed(spelling: str) -> bool:
    """Distinguish markup from the whitespace and words that some tokenizers also have as added tokens."""
    return len(spelling) > 2 and spelling[0] in "<[" and spelling[-1] in ">]"


def _merged(messages: Conversation) -> dict[str, str]:
    return messages[-1] | {"content": "\n\n".join(message["content"] for message in messages)}
