"""Formats answers as OpenAI's completions and chat completions."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, ClassVar

import msgspec

from kvrelay.api.answer import Answer
from kvrelay.api.openai.requests import StreamOptions
from kvrelay.results import Choice, Chunk, Logprob, Usage

Json = dict[str, Any]


class Response(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, model: str) -> None:
        self._answer = answer
        self._heading = {"id": f"{self.id_prefix}-{answer.id}", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        """Return an unstreamed response. Logprobs are encoded as they arrive, so that no other stream is paused."""
        encoded: dict[int, dict[str, bytearray]] = defaultdict(lambda: defaultdict(lambda: bytearray(b"[")))

        def encode_logprobs(chunk: Chunk) -> None:
            for name, items in self._logprobs(chunk).items():
                encoded[chunk.index][name] += msgspec.json.encode(items)[1:-1] + b","

        completion = await self._answer.whole(encode_logprobs)
        choices = []
        for choice in completion.choices:
            for listed in encoded[choice.index].values():
                listed[-1:] = b"]"  # This edits in place, since copying a large answer takes long.
            logprobs = {name: msgspec.Raw(listed) for name, listed in encoded[choice.index].items()}
            choices.append(self._choice(choice, streamed=False) | {"logprobs": logprobs or None})
        return self._heading | {
            "object": self.whole_object,
            "choices": choices,
            "usage": _usage(completion.usage),
            "kvrelay": completion.report,
        }

    async def events(self, options: StreamOptions) -> AsyncIterator[Json]:
        heading = self._heading | {"object": self.chunk_object}
        sent_tokens = 0
        async for chunk in self._answer:
            event: Json = heading | {"choices": [self._choice(chunk, streamed=True)]}
            sent_tokens += len(chunk.token_ids)
            if options.continuous_usage_stats:
                so_far = Usage(prompt_tokens=self._answer.prompt_tokens, completion_tokens=sent_tokens)
                event["usage"] = _usage(chunk.usage or so_far)
            if chunk.usage and options.include_usage:
                yield event
                event = heading | {"choices": [], "usage": _usage(chunk.usage)}
            yield event | {"kvrelay": chunk.report} if chunk.report else event

    def _choice(self, choice: Choice, streamed: bool) -> Json:
        logprobs = self._logprobs(choice) if choice.logprobs else None
        field, text = self._text(choice, streamed)
        return {"index": choice.index, "logprobs": logprobs, "finish_reason": choice.finish_reason, field: text}

    @abstractmethod
    def _text(self, choice: Choice, streamed: bool) -> tuple[str, object]:
        """Return the name and the value of the field that holds the choice's text."""

    @abstractmethod
    def _logprobs(self, choice: Choice) -> Json: ...


class TextResponse(Response):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _text(self, choice: Choice, streamed: bool) -> tuple[str, object]:
        return "text", choice.text

    def _logprobs(self, choice: Choice) -> Json:
        return {
            "tokens": [_spelling(logprob, "bytes:") for logprob in choice.logprobs],
            "token_logprobs": [logprob.logprob for logprob in choice.logprobs],
            "top_logprobs": list(map(_top_by_spelling, choice.logprobs)),
            "text_offset": [logprob.text_offset for logprob in choice.logprobs],
        }


class ChatResponse(Response):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, answer: Answer, model: str) -> None:
        super().__init__(answer, model)
        self._begun: set[int] = set()

    def _text(self, choice: Choice, streamed: bool) -> tuple[str, object]:
        field = "delta" if streamed else "message"
        if choice.index in self._begun:
            return field, {"content": choice.text}
        self._begun.add(choice.index)
        return field, {"role": "assistant", "content": choice.text}

    def _logprobs(self, choice: Choice) -> Json:
        return {
            "content": [
                _token(logprob) | {"top_logprobs": list(map(_token, logprob.top))} for logprob in choice.logprobs
            ]
        }


def _token(logprob: Logprob) -> Json:
    return {"token": _spelling(logprob), "logprob": logprob.logprob, "bytes": list(logprob.token_bytes)}


def _spelling(logprob: Logprob, prefix: str = "") -> str:
    """Return the token's text, or its bytes as escapes if they are not whole characters, so that no two look alike."""
    if logprob.text.encode() == logprob.token_bytes:
        return logprob.text
    return prefix + "".join(f"\\x{byte:02x}" for byte in logprob.token_bytes)


def _top_by_spelling(chosen: Logprob) -> dict[str, float]:
    """Return the top logprobs by token text. Among tokens with equal bytes, the chosen or else the likeliest wins."""
    top: dict[str, float] = {}
    for other in chosen.top:
        top.setdefault(_spelling(other, "bytes:"), other.logprob)
    return top | {_spelling(chosen, "bytes:"): chosen.logprob}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
