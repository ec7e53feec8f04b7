"""Serializes a whole answer for gRPC a chunk at a time, since doing it at the end would pause every other stream.

Serialized protobuf messages merge when they are concatenated, so a choice is the concatenation of its parts.
"""

import asyncio
from collections import defaultdict

from kvrelay.api.answer import Answer
from kvrelay.protobuf import to_message
from kvrelay.results import Chunk
from kvrelay.v1 import kvrelay_pb2 as pb


async def serialize_whole(answer: Answer) -> list[bytes]:
    """Return the parts of a serialized GenerateResponse."""
    logprobs: defaultdict[int, list[bytes]] = defaultdict(list)

    def serialize_logprobs(chunk: Chunk) -> None:
        part = to_message({"logprobs": chunk.logprobs, "prompt_logprobs": chunk.prompt_logprobs}, pb.Choice)
        logprobs[chunk.index].append(part.SerializeToString())

    completion = await answer.whole(serialize_logprobs)
    parts = []
    for choice in completion.choices:
        of_choice = [to_message(choice, pb.Choice).SerializeToString(), *logprobs[choice.index]]
        parts += as_field(pb.GenerateResponse.CHOICES_FIELD_NUMBER, of_choice)
        await asyncio.sleep(0)
    ending = to_message({"usage": completion.usage, "report": completion.report}, pb.GenerateResponse)
    return [*parts, ending.SerializeToString()]


def as_field(number: int, parts: list[bytes]) -> list[bytes]:
    """Return the parts of a length-delimited field, which holds a message or a string."""
    return [_varint(number << 3 | 2), _varint(sum(map(len, parts))), *parts]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
