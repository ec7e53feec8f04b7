"""Renders a conversation with a model's chat template, and checks that all of it reaches the prompt."""

import inspect
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.defaults import DEFAULT_NAMESPACE
from transformers import PreTrainedTokenizerBase

from kvrelay.api.tokenization.chat import Chat, Conversation
from kvrelay.api.tokenization.escaping import NO_ESCAPES, Escaper
from kvrelay.api.tokenization.general_form import RESULT_END
from kvrelay.api.tokenization.layout import Traits, lay_out, with_system_first
from kvrelay.api.tokenization.probing import PROBE, PROBES, TOOL, WHOLE_TOOL, as_probes, learn_traits, numbered
from kvrelay.errors import ModelError, invalid

DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
DATES = "kvrelay_dates"
RESERVED_NAMES = {
    *("self", "messages", "conversations", "raise_exception", "strftime_now", DATES),
    *DEFAULT_NAMESPACE,
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
} - {"documents"}
"""Jinja, transformers or kvrelay gives these names a meaning. `documents` reaches a template as any variable does."""


class ChatTemplate:
    """A chat template, whose behaviour is learnt by rendering samples. Several threads may use it."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._hf_tokenizer = tokenizer
        self.source = source
        self.exists = bool(source)
        # transformers lets no function into a template, so each call for the date becomes a variable.
        self._date_formats = [date_format for _, date_format in DATE_CALL.findall(source)]
        self._source = DATE_CALL.sub(lambda call: f"{DATES}[{self._date_formats.index(call[2])}]", source)
        self._reserved = RESERVED_NAMES | tokenizer.special_tokens_map.keys()
        traits = learn_traits(self.sample)
        self.traits = replace(
            traits,
            # A default that may hold the date would keep that of the start-up.
            default_system="" if self._date_formats else traits.default_system,
            result_tags_are_text=RESULT_END in source and RESULT_END not in tokenizer.get_added_vocab(),
        )

    def lay_out(self, chat: Chat, escaper: Escaper = NO_ESCAPES) -> Chat:
        """Return the chat in the form that `render` takes."""
        for name in sorted(chat.variables.keys() & self._reserved):
            raise invalid(f"chat_template_kwargs.{name}", "is not a variable that a request may set")
        try:
            return lay_out(chat, self.traits, escaper)
        except RecursionError:
            raise invalid("tools" if chat.tools else "chat_template_kwargs", "is nested too deeply") from None

    def render(self, laid_out: Chat) -> str:
        """Return what `apply_chat_template` gives."""
        if not self.exists:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        try:
            return self._apply(laid_out)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise invalid(self._blame(laid_out), f"the model's chat template refused them: {error!s:.500}") from error

    def sample(self, chat: Chat, traits: Traits | None = None) -> str:
        """Lay out and render a chat. The result is empty if the template refuses it."""
        return self._try(lay_out(chat, traits or self.traits, NO_ESCAPES))

    def check_none_dropped(self, chat: Chat) -> None:
        probes, described = as_probes(chat.messages)
        sample = self.sample(replace(chat, messages=probes, tools=[WHOLE_TOOL] if chat.tools else ()))
        if not sample:
            return
        shown = set(map(int, PROBES.findall(sample)))
        for number in sorted(described.keys() - shown):
            raise invalid("messages", f"the model's chat template leaves out {described[number]}")
        if chat.tools and TOOL not in sample:
            raise invalid("tools", "the model's chat template leaves them out of this conversation")

    def check_usable(self, name: str) -> None:
        """Stop the start if the template that the operator knows as `name` can show no question."""
        if PROBE.format(1) in self.sample(Chat(numbered(["system", "user"]))):
            return
        try:
            rendered = self._apply(self._question(with_tool=self.traits.shows_tools))
        except TemplateSyntaxError as error:
            raise ModelError(f"{name} has a syntax error on line {error.lineno}: {error.message}") from error
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ModelError(f"{name} fails on a conversation of one user's message: {error!s:.500}") from error
        if PROBE.format(0) not in rendered:
            raise ModelError(f"{name} does not show a user's message; it should be a Jinja template over `messages`")

    def with_system_first(self, messages: Conversation) -> Conversation:
        """Keep a context's document at the start of every conversation, or its KV cache would never be reused."""
        return with_system_first(messages, self.traits)

    def _blame(self, laid_out: Chat) -> str:
        """Return the field that makes the template fail. Only a short conversation is rendered to find it."""
        question = self._question(with_tool=bool(laid_out.tools))
        if not self._try(question):
            return "messages"
        if laid_out.tools and not self._try(replace(question, tools=laid_out.tools)):
            return "tools"
        if laid_out.variables and not self._try(replace(question, variables=laid_out.variables)):
            return "chat_template_kwargs"
        return "messages"

    def _question(self, with_tool: bool) -> Chat:
        return self.lay_out(Chat(numbered(["user"]), [WHOLE_TOOL] if with_tool else ()))

    def _try(self, laid_out: Chat) -> str:
        try:
            return self._apply(laid_out) if self.exists else ""
        except Exception:  # A template is a program, and may fail in any way.
            return ""

    def _apply(self, laid_out: Chat) -> str:
        moment = datetime.fromtimestamp(laid_out.now) if laid_out.now else datetime.now()
        rendered: str = self._hf_tokenizer.apply_chat_template(
            list(laid_out.messages),
            tools=list(laid_out.tools) or None,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=laid_out.generation_prompt,
            continue_final_message=laid_out.continues,
            **laid_out.variables,
            **{DATES: [moment.strftime(date_format) for date_format in self._date_formats]},
        )
        return rendered


def load_templates(tokenizer: Any, given: dict[str, str] | None) -> tuple[ChatTemplate, ChatTemplate]:
    """Return the templates for requests without tools and with them. `given` replaces the tokenizer's own."""
    stated = given or tokenizer.chat_template or ""
    sources = stated if isinstance(stated, dict) else {"default": stated}
    default = ChatTemplate(tokenizer, sources.get("default", ""))
    for_tools = ChatTemplate(tokenizer, sources["tool_use"]) if sources.get("tool_use") else default
    if given:
        default.check_usable("--chat-template")
        for_tools.check_usable("the tool_use template of --chat-template")
    return default, for_tools
