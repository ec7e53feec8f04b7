"""Counts the elements of a JSON body or a protobuf message before it is parsed.

A parser holds the GIL from start to end, even on another thread, and its time and memory grow with the number of
elements. These checks work in short steps and build nothing, so they let the event loop run.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from kvrelay.errors import invalid

MAX_DEPTH = 64
MAX_CONTAINERS = 65_536
MAX_STRINGS = 200_000
MAX_VALUES = 1_250_000
MAX_FIELDS = 100_000
STEP_BYTES = 64 << 10

_NOT_STRUCTURE = bytes(set(range(256)).difference(b"[]{},"))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_VARINT_CONTINUES = bytes(range(128, 256))
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


def check_json(body: bytes | bytearray, field: str = "body") -> None:
    """Refuse a body that is past a limit. Whether it is valid JSON is left to the parser."""
    depth = containers = quotes = values = 0
    for step in _without_escapes(body):
        parts = step.split(b'"')
        structure = b"".join(parts[quotes % 2 :: 2]).translate(None, _NOT_STRUCTURE)
        brackets = structure.replace(b",", b"")
        opened = brackets.count(b"[") + brackets.count(b"{")
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        if depth < 0:
            return  # The parser will stop at this unmatched bracket.
        quotes += len(parts) - 1
        containers += opened
        values += len(structure) - len(brackets) + opened
        _check(field, max(depths), MAX_DEPTH, "levels of nesting")
        _check(field, containers, MAX_CONTAINERS, "lists and objects")
        _check(field, quotes // 2, MAX_STRINGS, "strings")
        _check(field, values, MAX_VALUES, "values")


def check_protobuf(encoded: bytes, descriptor: Any) -> None:
    """Refuse a message that is past a limit. Each item of a repeated field is a field, unless it is a packed number."""
    try:
        _count_fields(memoryview(encoded), descriptor, Counter())
    except (IndexError, KeyError):
        raise invalid("request", f"is not a valid {descriptor.name}") from None


def _without_escapes(body: bytes | bytearray) -> Iterator[bytes]:
    """Yield the body in steps, with escaped quotes removed, so that each quote left opens or closes a string."""
    carried = b""
    for start in range(0, len(body), STEP_BYTES):
        step = (carried + body[start : start + STEP_BYTES]).replace(b"\\\\", b"")
        carried = b"\\" if step.endswith(b"\\") else b""
        yield step.replace(b'\\"', b"")


def _count_fields(encoded: memoryview, descriptor: Any, counts: Counter[str]) -> None:
    at = 0
    while at < len(encoded):
        counts["fields"] += 1
        _check("request", counts["fields"], MAX_FIELDS, "fields")
        tag, at = _read_varint(encoded, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _read_varint(encoded, at)
        elif wire_type == _DELIMITED:
            size, at = _read_varint(encoded, at)
            field = descriptor.fields_by_number.get(number)
            content = encoded[at : at + size]
            at += size
            if field and field.message_type:
                _count_fields(content, field.message_type, counts)
            elif field and field.is_packed:
                counts["values"] += len(bytes(content).translate(None, _VARINT_CONTINUES))
                _check("request", counts["values"], MAX_VALUES, "values")
        else:
            at += {_FIXED_64: 8, _FIXED_32: 4}[wire_type]


def _read_varint(encoded: memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and where it ends."""
    value = 0
    for index in range(10):
        byte = encoded[at + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, at + index + 1
    raise IndexError("a varint has at most 10 bytes")


def _check(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise invalid(field, f"has more than the limit of {limit:,} {unit}")
