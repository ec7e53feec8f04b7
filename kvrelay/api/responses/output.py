"""Gathers an answer into a response's output items, and describes each change as an event."""

import io
import secrets
from collections.abc import Iterator, Sequence

import msgspec

from kvrelay.api.request import MAX_NAME, MAX_TOOLS, JsonObject, Message, PastToolCall
from kvrelay.api.translation.blocks import BlockSplitter, Delta
from kvrelay.results import Choice, Chunk, Logprob

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class _Item:
    """One output item. A reasoning item and a message have one content part each, and a call has none."""

    def __init__(self, first: Delta, index: int) -> None:
        self.kind = first.kind
        self.call = first.call
        self.text = io.StringIO()
        self._id = new_id(ID_PREFIXES[first.kind])
        self._index = index
        self._status = "in_progress"

    def shown(self, logprobs: object = ()) -> JsonObject:
        heading = {"id": self._id, "status": self._status}
        if self.kind == "call":
            call = {"call_id": self.call.id, "name": self.call.name, "arguments": self.text.getvalue()}
            return {"type": "function_call", **heading, **call}
        content = [] if self._status == "in_progress" else [self._part(logprobs)]
        if self.kind == "reasoning":
            return {"type": "reasoning", **heading, "summary": [], "content": content}
        return {"type": "message", **heading, "role": "assistant", "content": content}

    def begin(self) -> Iterator[JsonObject]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.shown()}
        if self.kind != "call":
            yield self._event("response.content_part.added", part=self._part())

    def extend(self, text: str, logprobs: Sequence[JsonObject]) -> JsonObject:
        self.text.write(text)
        event = self._event(f"{EVENT_PREFIXES[self.kind]}.delta", delta=text)
        return event | {"logprobs": logprobs} if self.kind == "text" else event

    def end(self, status: str) -> Iterator[JsonObject]:
        self._status = status
        done = f"{EVENT_PREFIXES[self.kind]}.done"
        if self.kind == "call":
            yield self._event(done, name=self.call.name, arguments=self.text.getvalue())
        else:
            event = self._event(done, text=self.text.getvalue())
            yield event | {"logprobs": []} if self.kind == "text" else event
            yield self._event("response.content_part.done", part=self._part())
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.shown()}

    def _part(self, logprobs: object = ()) -> JsonObject:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text.getvalue()}
        return {"type": "output_text", "text": self.text.getvalue(), "annotations": [], "logprobs": logprobs}

    def _event(self, kind: str, **fields: object) -> JsonObject:
        event = {"type": kind, "item_id": self._id, "output_index": self._index, **fields}
        return event if self.kind == "call" else event | {"content_index": 0}


class Output:
    def __init__(self) -> None:
        self._splitter = BlockSplitter()
        self._items: list[_Item] = []

    def add(self, chunk: Choice, logprobs: Sequence[JsonObject] = ()) -> list[JsonObject]:
        """Add a chunk or a whole choice, with the logprobs of its text. Return the events that describe it."""
        events: list[JsonObject] = []
        for delta in self._splitter.deltas(chunk):
            if delta.begins_block:
                events += self.end("completed")
                self._items.append(_Item(delta, len(self._items)))
                events += self._items[-1].begin()
            if delta.text:
                events.append(self._items[-1].extend(delta.text, logprobs))
        # The answer's last tokens, such as its end token, have logprobs and no text.
        if logprobs and not chunk.text and self._items[-1].kind == "text":
            events.append(self._items[-1].extend("", logprobs))
        if chunk.finish_reason:
            events += self.end("incomplete" if chunk.finish_reason == "length" else "completed")
        return events

    def end(self, status: str) -> list[JsonObject]:
        """End the open item, if there is one."""
        return list(self._items[-1].end(status)) if self._items else []

    def shown(self, logprobs: object = ()) -> list[JsonObject]:
        return [item.shown(logprobs) for item in self._items]

    def as_message(self) -> Message:
        """Return the output as the assistant's turn in a later request's history."""
        # A model that no grammar holds may make more calls, or write longer names, than a message can have.
        calls = [
            PastToolCall(id=item.call.id, name=item.call.name[:MAX_NAME], arguments=item.text.getvalue())
            for item in self._items
            if item.kind == "call" and item.call.name
        ][:MAX_TOOLS]
        reasoning = self._joined("reasoning") or None
        return Message(role="assistant", content=self._joined("text"), reasoning=reasoning, tool_calls=calls or None)

    def _joined(self, kind: str) -> str:
        return "".join(item.text.getvalue() for item in self._items if item.kind == kind)


class TextLogprobs:
    """Picks the logprobs of an answer's text from among those of its reasoning and its calls."""

    def __init__(self) -> None:
        self._undecided: list[Logprob] = []
        """The logprobs of tokens that have shown nothing yet, such as the first bytes of a character."""
        self._is_in_text = False
        self._encoded = bytearray()

    def take(self, chunk: Chunk) -> list[JsonObject]:
        self._undecided += chunk.logprobs
        if chunk.text or chunk.reasoning or chunk.tool_calls:
            self._is_in_text = bool(chunk.text)
        elif not chunk.finish_reason:
            return []
        taken, self._undecided = self._undecided, []
        if not self._is_in_text:
            return []
        return [_token(logprob) | {"top_logprobs": list(map(_token, logprob.top))} for logprob in taken]

    def keep(self, chunk: Chunk) -> None:
        """Encode a chunk's logprobs now, since encoding a whole answer's at once would pause other streams."""
        if logprobs := self.take(chunk):
            self._encoded += b"," if self._encoded else b"["
            self._encoded += msgspec.json.encode(logprobs)[1:-1]

    def kept(self) -> msgspec.Raw:
        """Return all that was kept, as a JSON list. Nothing more can be kept after this."""
        self._encoded += b"]" if self._encoded else b"[]"
        return msgspec.Raw(self._encoded)


def _token(logprob: Logprob) -> JsonObject:
    return {"token": logprob.text, "logprob": logprob.logprob, "bytes": list(logprob.token_bytes)}
