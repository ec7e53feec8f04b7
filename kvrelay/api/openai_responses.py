"""Answers in the shapes of OpenAI's two completion APIs."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Any, ClassVar

from kvrelay.api.answer import Answer
from kvrelay.api.openai_requests import StreamOptions
from kvrelay.api.text import BROKEN_CHARACTER
from kvrelay.results import Choice, Logprob, Usage

Json = dict[str, Any]


class Response(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, model: str) -> None:
        self._answer = answer
        self._heading = {"id": f"{self.id_prefix}-{answer.id}", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        completion = await self._answer.whole()
        return self._heading | {
            "object": self.whole_object,
            "choices": [self._choice(choice, streamed=False) for choice in completion.choices],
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
        common = {"index": choice.index, "logprobs": logprobs, "finish_reason": choice.finish_reason}
        return common | self._text(choice, streamed)

    @abstractmethod
    def _text(self, choice: Choice, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice) -> Json: ...


class TextResponse(Response):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, answer: Answer, model: str) -> None:
        super().__init__(answer, model)
        self._offsets: Counter[int] = Counter()

    def _text(self, choice: Choice, streamed: bool) -> Json:
        return {"text": choice.text}

    def _logprobs(self, choice: Choice) -> Json:
        tokens = [logprob.text for logprob in choice.logprobs]
        *offsets, self._offsets[choice.index] = accumulate(map(len, tokens), initial=self._offsets[choice.index])
        return {
            "tokens": tokens,
            "token_logprobs": [logprob.logprob for logprob in choice.logprobs],
            "top_logprobs": [
                {other.text: other.logprob for other in (*logprob.top, logprob)} for logprob in choice.logprobs
            ],
            "text_offset": offsets,
        }


class ChatResponse(Response):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, answer: Answer, model: str) -> None:
        super().__init__(answer, model)
        self._begun: set[int] = set()

    def _text(self, choice: Choice, streamed: bool) -> Json:
        role = {} if choice.index in self._begun else {"role": "assistant"}
        self._begun.add(choice.index)
        return {"delta" if streamed else "message": role | {"content": choice.text}}

    def _logprobs(self, choice: Choice) -> Json:
        return {
            "content": [
                _token(logprob) | {"top_logprobs": list(map(_token, logprob.top))} for logprob in choice.logprobs
            ]
        }


def _token(logprob: Logprob) -> Json:
    encoded = None if BROKEN_CHARACTER in logprob.text else list(logprob.text.encode())
    return {"token": logprob.text, "logprob": logprob.logprob, "bytes": encoded}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
