"""Formats an answer as a response object, or as the events that stream one."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count

from kvrelay.api.answer import Answer
from kvrelay.api.http.messages import openai_error
from kvrelay.api.request import JsonObject, Message
from kvrelay.api.responses.output import Output, TextLogprobs, new_id
from kvrelay.errors import KvrelayError, OverloadedError
from kvrelay.results import Choice, Report, Usage

OnFinish = Callable[[JsonObject, Message], Awaitable[None]]
"""This takes the finished response and its output as a message, before the caller is told that it has finished."""


class ResponseFormatter:
    def __init__(self, answer: Answer, model: str, echoed: JsonObject, on_finish: OnFinish) -> None:
        self._answer = answer
        self._on_finish = on_finish
        self._output = Output()
        self._logprobs = TextLogprobs()
        self._unfinished: JsonObject = {
            # The answer's own id may hold the caller's request id, which need not be safe in a URL.
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **echoed,
        }

    async def whole(self) -> JsonObject:
        completion = await self._answer.whole(self._logprobs.keep)
        [choice] = completion.choices
        self._output.add(choice)
        response = await self._finish(choice, completion.usage, completion.report)
        return response | {"output": self._output.shown(self._logprobs.kept())}

    async def events(self) -> AsyncIterator[JsonObject]:
        numbers = count()
        async for event in self._unnumbered_events():
            yield event | {"sequence_number": next(numbers)}

    async def _unnumbered_events(self) -> AsyncIterator[JsonObject]:
        yield {"type": "response.created", "response": self._unfinished}
        yield {"type": "response.in_progress", "response": self._unfinished}
        try:
            async for chunk in self._answer:
                for event in self._output.add(chunk, self._logprobs.take(chunk)):
                    yield event
        except KvrelayError as error:
            for event in self._failure_events(error):
                yield event
            return
        assert chunk.usage and chunk.report
        response = await self._finish(chunk, chunk.usage, chunk.report)
        yield {"type": f"response.{response['status']}", "response": response}

    async def _finish(self, last: Choice, usage: Usage, report: Report) -> JsonObject:
        ending: JsonObject = {"status": "completed", "completed_at": int(time.time())}
        if last.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response = (
            self._unfinished | ending | {"output": self._output.shown(), "usage": _usage(usage), "kvrelay": report}
        )
        await self._on_finish(response, self._output.as_message())
        return response

    def _failure_events(self, error: KvrelayError) -> list[JsonObject]:
        self._output.end("incomplete")
        described = openai_error(error)["error"]
        code = "rate_limit_exceeded" if isinstance(error, OverloadedError) else "server_error"
        failed = {"status": "failed", "output": self._output.shown(), "error": {"code": code, "message": str(error)}}
        return [
            # The event's schema has the error's fields at the top, but OpenAI's SDK raises only for an `error` field.
            described | {"type": "error", "error": described},
            {"type": "response.failed", "response": self._unfinished | failed},
        ]


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
