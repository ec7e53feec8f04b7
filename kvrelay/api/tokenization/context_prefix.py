"""Keeps a context's tokens at the start of every conversation that continues it.

Only those tokens are charged to the context, and only their KV cache is purged when it is deleted.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvrelay.api.request import Options
from kvrelay.api.tokenization.chat import Chat, Conversation, has_later_system, is_tool_message
from kvrelay.api.tokenization.encoding import shared_start
from kvrelay.errors import InvalidRequestError, invalid


@dataclass(frozen=True)
class ContextChat:
    """A context's messages, and the means to tokenize what continues them."""

    messages: Conversation
    created_at: int
    encode: Callable[[Chat], list[int]]
    with_system_first: Callable[[Conversation], Conversation]

    def prefix(self) -> list[int]:
        """Return the tokens that every continuation of the messages starts with.

        Rendering them alone is not enough. A template may hold a system message back until a user speaks, refuse a
        conversation with no question, or render the last turn differently.
        """
        last = self.messages[-1]
        results = ["tool"] * len(last.get("tool_calls", ()))
        roles = [*results, "assistant", "user"] if last["role"] == "user" or is_tool_message(last) else ["user"]
        shared = shared_start(self._continued(roles, "A"), self._continued(roles, "1"))
        if last["role"] == "tool":  # A question or another result may join this result's turn.
            for joining in ("user", "tool"):
                with suppress(InvalidRequestError):
                    shared = shared_start(shared, self._continued([joining, "assistant", "user"], "A"))
        alone = self._alone()
        return alone if alone and _starts_with(shared, alone) else shared

    def before_text(self, prefix: Sequence[int]) -> list[int]:
        """Return the tokens that a text prompt follows, or nothing if the template cannot show the messages alone."""
        alone = self._alone()
        return list(prefix) if _may_be_rewritten(self.messages) and not _starts_with(alone, prefix) else alone

    def with_question(self, question: Conversation, options: Options, prefix: Sequence[int]) -> list[int]:
        """Tokenize the context and the messages after it. Refuse by name whatever would change the `prefix`."""
        if tokens := self._keeping(prefix, question, options):
            return tokens
        field = "messages"
        without_tools = options.model_copy(update={"tools": []})
        without_both = without_tools.model_copy(update={"chat_template_kwargs": {}})
        with suppress(InvalidRequestError):
            if options.tools and self._keeping(prefix, question, without_tools):
                field = "tools"
            elif options.chat_template_kwargs and self._keeping(prefix, question, without_both):
                field = "chat_template_kwargs"
        raise invalid(
            field,
            "cannot be sent with this context, because the model's chat template would then change the context's "
            "tokens; send the context's content as messages instead",
        )

    def _keeping(self, prefix: Sequence[int], question: Conversation, options: Options) -> list[int] | None:
        for earlier in _as_earlier_turns(self.messages):
            plain = self._chat([*earlier, *question])
            chat = plain.with_options(options)
            tokens = self.encode(chat)
            is_plain = chat == plain and not _may_be_rewritten([*self.messages, *question])
            if is_plain or _starts_with(tokens, prefix):
                return tokens
        return None

    def _continued(self, roles: list[str], text: str) -> list[int]:
        return self.encode(self._chat([*self.messages, *({"role": role, "content": text} for role in roles)]))

    def _alone(self) -> list[int]:
        """Tokenize the messages with no generation prompt. Return nothing if the template refuses or drops any."""
        try:
            return self.encode(Chat(self.messages, generation_prompt=False, now=self.created_at))
        except InvalidRequestError:
            return []

    def _chat(self, messages: Conversation) -> Chat:
        return Chat(self.with_system_first(messages), now=self.created_at)


def _as_earlier_turns(messages: Conversation) -> Iterator[Conversation]:
    """Yield a context's messages, then without their reasoning, and then also without the text beside calls.

    A template may show those only until the next question. The context's tokens then lack them, and so must a prompt.
    """
    yield messages
    if any("reasoning" in message for message in messages):
        messages = [{name: value for name, value in one.items() if name != "reasoning"} for one in messages]
        yield messages
    if any(message.get("tool_calls") and message["content"] for message in messages):
        yield [message | {"content": ""} if message.get("tool_calls") else message for message in messages]


def _may_be_rewritten(messages: Conversation) -> bool:
    """Whether any message is of a kind whose rendering may depend on the messages around it."""
    return has_later_system(messages) or any(is_tool_message(one) or one.get("reasoning") for one in messages)


def _starts_with(tokens: list[int], prefix: Sequence[int]) -> bool:
    return tokens[: len(prefix)] == list(prefix)
