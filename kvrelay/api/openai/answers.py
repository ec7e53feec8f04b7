"""Formats answers as OpenAI's completions and chat completions."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import ClassVar

import msgspec

from kvrelay.api.answer import Answer
from kvrelay.api.openai.requests import OpenAIRequest, StreamOptions
from kvrelay.api.request import JsonObject
from kvrelay.results import Choice, Chunk, Logprob, ToolCall, Usage

PROMPT_LOGPROBS = "prompt_logprobs"


class Response(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, model: str, parsed: OpenAIRequest) -> None:
        self._answer = answer
        self._options = parsed.request.options
        self._delivery = parsed.delivery
        self._heading = {"id": f"{self.id_prefix}-{answer.id}", "created": int(time.time()), "model": model}

    async def whole(self) -> JsonObject:
        """Return an unstreamed response. Logprobs are encoded as they arrive, so that no other stream is paused."""
        encoded: dict[int, dict[str, bytearray]] = defaultdict(lambda: defaultdict(lambda: bytearray(b"[")))

        def encode_logprobs(chunk: Chunk) -> None:
            for name, items in (self._logprobs(chunk) | {PROMPT_LOGPROBS: self._prompt_logprobs(chunk)}).items():
                if items:
                    encoded[chunk.index][name] += msgspec.json.encode(items)[1:-1] + b","

        completion = await self._answer.whole(encode_logprobs)
        choices = []
        for choice in completion.choices:
            for listed in encoded[choice.index].values():
                listed[-1:] = b"]"  # This edits in place, since copying a large answer takes long.
            logprobs = {name: msgspec.Raw(listed) for name, listed in encoded[choice.index].items()}
            of_prompt = logprobs.pop(PROMPT_LOGPROBS, None)
            choices.append(self._choice(choice, logprobs, of_prompt, streamed=False))
        body = {"object": self.whole_object, "choices": choices, "usage": _usage(completion.usage)}
        return self._placed(self._heading | body | {"kvrelay": completion.report})

    async def events(self, options: StreamOptions) -> AsyncIterator[JsonObject]:
        heading = self._heading | {"object": self.chunk_object}
        sent_tokens = 0
        async for chunk in self._answer:
            of_prompt = chunk.prompt_token_ids or chunk.prompt_logprobs
            logprobs = self._logprobs(chunk) if chunk.logprobs or of_prompt else {}
            choice = self._choice(chunk, logprobs, of_prompt and self._prompt_logprobs(chunk), streamed=True)
            event: JsonObject = heading | {"choices": [choice]}
            if of_prompt:
                event = self._placed(event)
            sent_tokens += len(chunk.token_ids)
            if options.continuous_usage_stats:
                so_far = Usage(prompt_tokens=self._answer.prompt_tokens, completion_tokens=sent_tokens)
                event["usage"] = _usage(chunk.usage or so_far)
            if chunk.usage and options.include_usage:
                yield event
                event = heading | {"choices": [], "usage": _usage(chunk.usage)}
            yield event | {"kvrelay": chunk.report} if chunk.report else event

    def _choice(self, choice: Choice, logprobs: JsonObject, prompt_logprobs: object, streamed: bool) -> JsonObject:
        field, text = self._text(choice, streamed)
        shown: JsonObject = {"index": choice.index, "finish_reason": choice.finish_reason, field: text}
        shown["logprobs"] = logprobs if any(logprobs.values()) else None
        if choice.stop_string:
            shown["stop_reason"] = choice.stop_string
        if prompt_logprobs:
            shown[PROMPT_LOGPROBS] = prompt_logprobs
        if self._options.return_token_ids:
            shown["token_ids"] = choice.token_ids
            if choice.prompt_token_ids:
                shown["prompt_token_ids"] = choice.prompt_token_ids
        return shown

    def _prompt_logprobs(self, chunk: Choice) -> list[JsonObject | None]:
        """Return vLLM's form: null for the first token, and then a map by token id for each position."""
        if (count := self._options.prompt_logprobs) is None:
            return []
        positions: list[JsonObject | None] = [None] if chunk.prompt_token_ids else []
        for actual in chunk.prompt_logprobs:
            ranked: Iterator[tuple[int | None, Logprob]] = enumerate(actual.top[:count], 1)
            positions.append(
                {
                    str(token.token_id): {"logprob": token.logprob, "rank": rank, "decoded_token": token.text}
                    for rank, token in [(None, actual), *ranked]
                }
            )
        return positions

    def _spelling(self, logprob: Logprob, prefix: str = "") -> str:
        """Return the token's text, or its bytes as escapes if they are not whole characters, so no two look alike."""
        if self._delivery.return_tokens_as_token_ids:
            return f"token_id:{logprob.token_id}"
        if logprob.text.encode() == logprob.token_bytes:
            return logprob.text
        return prefix + "".join(f"\\x{byte:02x}" for byte in logprob.token_bytes)

    def _placed(self, body: JsonObject) -> JsonObject:
        """Move the choices' fields about the prompt to where vLLM has them on this route."""
        return body

    @abstractmethod
    def _text(self, choice: Choice, streamed: bool) -> tuple[str, object]:
        """Return the name and the value of the field that holds the choice's text."""

    @abstractmethod
    def _logprobs(self, choice: Choice) -> JsonObject: ...


class TextResponse(Response):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _text(self, choice: Choice, streamed: bool) -> tuple[str, object]:
        return "text", choice.text

    def _logprobs(self, choice: Choice) -> JsonObject:
        echoes = self._options.echo and self._options.logprobs is not None
        scored = choice.prompt_logprobs + choice.logprobs if echoes else choice.logprobs
        # Nothing predicts an echoed prompt's first token, so it has null in place of its logprobs.
        first = [self._answer.describe_token(token) for token in choice.prompt_token_ids[:1] if echoes]
        nulls: Sequence[object] = [None] * len(first)
        return {
            "tokens": [self._spelling(logprob, "bytes:") for logprob in (*first, *scored)],
            "token_logprobs": [*nulls, *(logprob.logprob for logprob in scored)],
            "top_logprobs": [*nulls, *map(self._top_by_spelling, scored)],
            "text_offset": [logprob.text_offset for logprob in (*first, *scored)],
        }

    def _top_by_spelling(self, chosen: Logprob) -> dict[str, float]:
        """Return the top logprobs by token text. Among tokens with equal bytes, the chosen or the likeliest wins."""
        top: dict[str, float] = {}
        for other in chosen.top[: self._options.logprobs]:
            top.setdefault(self._spelling(other, "bytes:"), other.logprob)
        return top | {self._spelling(chosen, "bytes:"): chosen.logprob}


class ChatResponse(Response):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, answer: Answer, model: str, parsed: OpenAIRequest) -> None:
        super().__init__(answer, model, parsed)
        self._begun: set[int] = set()

    def _text(self, choice: Choice, streamed: bool) -> tuple[str, object]:
        message: JsonObject = {"content": choice.text}
        if choice.index not in self._begun:
            self._begun.add(choice.index)
            message["role"] = "assistant"
        if choice.reasoning and self._delivery.include_reasoning:
            # vLLM renamed the field, and each name has clients that read only it.
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in choice.tool_calls]
            message["content"] = choice.text or None
        return "delta" if streamed else "message", message

    def _logprobs(self, choice: Choice) -> JsonObject:
        return {
            "content": [
                self._token(logprob) | {"top_logprobs": list(map(self._token, logprob.top))}
                for logprob in choice.logprobs
            ]
        }

    def _token(self, logprob: Logprob) -> JsonObject:
        return {"token": self._spelling(logprob), "logprob": logprob.logprob, "bytes": list(logprob.token_bytes)}

    def _placed(self, body: JsonObject) -> JsonObject:
        for choice in body["choices"]:
            of_prompt = {name: choice.pop(name) for name in ("prompt_token_ids", PROMPT_LOGPROBS) if name in choice}
            if choice["index"] == 0:
                body |= of_prompt
        return body


def _tool_call(call: ToolCall, streamed: bool) -> JsonObject:
    position: JsonObject = {"index": call.index} if streamed else {}
    if not call.id:
        return position | {"function": {"arguments": call.arguments}}
    return position | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(usage: Usage) -> JsonObject:
    reasoned = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
    return (reasoned if usage.reasoning_tokens else {}) | {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
