"""Renders a conversation with a model's chat template, and checks that all of it reaches the prompt."""

import inspect
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.defaults import DEFAULT_NAMESPACE
from transformers import PreTrainedTokenizerBase

from kvrelay.api.tokenization.chat import Chat, Conversation, has_later_system
from kvrelay.api.tokenization.escaping import NO_ESCAPES, Escaper
from kvrelay.api.tokenization.fitting import Traits, fit, with_system_first
from kvrelay.api.tokenization.general_form import RESULT_END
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
            # The default system message was sampled just now. If it may hold the date, it would be stale tomorrow.
            default_system="" if self._date_formats else traits.default_system,
            result_tags_are_text=RESULT_END in source and RESULT_END not in tokenizer.get_added_vocab(),
        )

    def fit(self, chat: Chat, escaper: Escaper = NO_ESCAPES) -> Chat:
        """Return the chat in the form that `render` takes."""
        if reserved := chat.variables.keys() & self._reserved:
            raise invalid(f"chat_template_kwargs.{min(reserved)}", "is not a variable that a request may set")
        try:
            return fit(chat, self._traits_for(chat), escaper)
        except RecursionError:
            raise invalid("tools" if chat.tools else "chat_template_kwargs", "is nested too deeply") from None

    def render(self, fitted: Chat) -> str:
        """Return what `apply_chat_template` gives."""
        if not self.exists:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        try:
            return self._apply(fitted)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise invalid(self._blame(fitted), f"the model's chat template refused them: {error!s:.500}") from error

    def sample(self, chat: Chat, traits: Traits | None = None) -> str:
        """Fit and render a chat. The result is empty if the template refuses it."""
        return self._try(fit(chat, traits or self.traits, NO_ESCAPES))

    def check_none_dropped(self, chat: Chat) -> None:
        sample, dropped = self._probe(chat, self._traits_for(chat))
        if not sample:
            return
        if dropped:
            raise invalid("messages", f"the model's chat template leaves out {dropped[0]}")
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

    def _traits_for(self, chat: Chat) -> Traits:
        """Probe whether this chat's later system messages are shown. In some templates that depends on their place."""
        if not has_later_system(chat.messages):
            return self.traits
        sample, dropped = self._probe(chat, self.traits)
        return replace(self.traits, keeps_later_system=bool(sample) and not dropped)

    def _probe(self, chat: Chat, traits: Traits) -> tuple[str, list[str]]:
        """Render probes in the chat's shape. Return the text, and a description of each message or call it lacks."""
        probes, described = as_probes(chat.messages)
        sample = self.sample(replace(chat, messages=probes, tools=[WHOLE_TOOL] if chat.tools else ()), traits)
        shown = set(map(int, PROBES.findall(sample)))
        return sample, [description for number, description in described.items() if number not in shown]

    def _blame(self, fitted: Chat) -> str:
        """Return the field that makes the template fail. Only a short conversation is rendered to find it."""
        question = self._question(with_tool=bool(fitted.tools))
        if not self._try(question):
            return "messages"
        if fitted.tools and not self._try(replace(question, tools=fitted.tools)):
            return "tools"
        if fitted.variables and not self._try(replace(question, variables=fitted.variables)):
            return "chat_template_kwargs"
        return "messages"

    def _question(self, with_tool: bool) -> Chat:
        return self.fit(Chat(numbered(["user"]), [WHOLE_TOOL] if with_tool else ()))

    def _try(self, fitted: Chat) -> str:
        try:
            return self._apply(fitted) if self.exists else ""
        except Exception:  # A template is a program, and may fail in any way.
            return ""

    def _apply(self, fitted: Chat) -> str:
        moment = datetime.fromtimestamp(fitted.now) if fitted.now else datetime.now()
        rendered: str = self._hf_tokenizer.apply_chat_template(
            list(fitted.messages),
            tools=list(fitted.tools) or None,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=fitted.generation_prompt,
            continue_final_message=fitted.continues,
            **fitted.variables,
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
