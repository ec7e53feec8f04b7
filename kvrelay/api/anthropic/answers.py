"""Formats an answer as an Anthropic message, or as the events that stream one."""

from collections.abc import AsyncIterator, Iterator

import pydantic_core

from kvrelay.api.answer import Answer
from kvrelay.api.anthropic.errors import error_body
from kvrelay.api.request import JsonObject
from kvrelay.api.translation.blocks import BlockSplitter, Delta
from kvrelay.errors import KvrelayError, status_of
from kvrelay.results import Choice, Usage

SIGNATURE = "unsigned"
"""Some clients leave a thinking block out of the history if its signature is empty."""
DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageFormatter:
    def __init__(self, answer: Answer, model: str, max_tokens: int) -> None:
        self._answer = answer
        self._max_tokens = max_tokens
        self._heading = {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "model": model}

    async def whole(self) -> JsonObject:
        completion = await self._answer.whole()
        [choice] = completion.choices
        return {
            **self._heading,
            "content": [_block(delta, delta.text, SIGNATURE) for delta in BlockSplitter().deltas(choice)],
            **self._ending(choice, completion.usage),
            "usage": _usage(completion.usage),
            "kvrelay": completion.report,
        }

    async def events(self) -> AsyncIterator[JsonObject]:
        # The cached tokens are not known yet. The usage in `message_delta` replaces this one.
        usage = _usage(Usage(prompt_tokens=self._answer.prompt_tokens))
        empty: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._heading | empty}
        blocks = _BlockEvents()
        try:
            async for chunk in self._answer:
                for event in blocks.add(chunk):
                    yield event
        except KvrelayError as error:
            yield error_body(error, status_of(error).http, str(error), self._answer.request_id)
            return
        assert chunk.usage
        for event in blocks.close():
            yield event
        ending = self._ending(chunk, chunk.usage)
        yield {"type": "message_delta", "delta": ending, "usage": _usage(chunk.usage), "kvrelay": chunk.report}
        yield {"type": "message_stop"}

    def _ending(self, choice: Choice, usage: Usage) -> JsonObject:
        if choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "length":
            reason = "max_tokens" if usage.completion_tokens >= self._max_tokens else "model_context_window_exceeded"
        else:
            reason = "stop_sequence" if choice.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string if reason == "stop_sequence" else None}


class _BlockEvents:
    def __init__(self) -> None:
        self._splitter = BlockSplitter()
        self._begun = 0
        self._is_thinking = False

    def add(self, chunk: Choice) -> Iterator[JsonObject]:
        for delta in self._splitter.deltas(chunk):
            if delta.begins_block:
                yield from self.close()
                self._begun += 1
                self._is_thinking = delta.kind == "reasoning"
                yield self._event("start", content_block=_block(delta, "", ""))
            if delta.text:
                kind, field = DELTA_FIELDS[delta.kind]
                yield self._event("delta", delta={"type": kind, field: delta.text})

    def close(self) -> Iterator[JsonObject]:
        if self._is_thinking:
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        if self._begun:
            yield self._event("stop")

    def _event(self, step: str, **fields: object) -> JsonObject:
        return {"type": f"content_block_{step}", "index": self._begun - 1, **fields}


def _block(first: Delta, text: str, signature: str) -> JsonObject:
    if first.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    if first.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": first.call.id, "name": first.call.name, "input": _tool_input(text)}


def _tool_input(arguments: str) -> JsonObject:
    """Return the arguments as an object. A call that was cut short keeps the fields that it finished."""
    try:
        parsed = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _usage(usage: Usage) -> JsonObject:
    """Return usage in which the input counts add up to the prompt. Writing to the cache is not counted apart."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
