"""Splits an answer into blocks of reasoning, text and tool calls, of which only the last is ever open."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from kvrelay.results import Choice, ToolCall

BlockKind = Literal["reasoning", "text", "call"]
NO_CALL = ToolCall()


class Delta(NamedTuple):
    kind: BlockKind
    text: str
    """More of the block's reasoning, text or arguments."""
    begins_block: bool
    call: ToolCall = NO_CALL
    """In the delta that begins a call, this has the call's id and name."""


class BlockSplitter:
    def __init__(self) -> None:
        self._open: tuple[BlockKind, int] | None = None

    def deltas(self, chunk: Choice) -> Iterator[Delta]:
        """Yield the deltas of a chunk, or of a whole choice. An answer with nothing in it gets one empty text block."""
        # Chunks that were joined may hold the end of the open call and the text that followed it.
        rest_of_call = [call for call in chunk.tool_calls if self._open == ("call", call.index)]
        new_calls = chunk.tool_calls[len(rest_of_call) :]
        for call in rest_of_call:
            yield self._delta("call", call.arguments, call)
        if chunk.reasoning:
            yield self._delta("reasoning", chunk.reasoning)
        if chunk.text:
            yield self._delta("text", chunk.text)
        for call in new_calls:
            yield self._delta("call", call.arguments, call)
        if chunk.finish_reason and self._open is None:
            yield self._delta("text", "")

    def _delta(self, kind: BlockKind, text: str, call: ToolCall = NO_CALL) -> Delta:
        begins_block = self._open != (kind, call.index)
        self._open = (kind, call.index)
        return Delta(kind, text, begins_block, call)
