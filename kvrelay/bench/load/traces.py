"""Reads public traces of real traffic: Mooncake's, Qwen-Bailian's, Azure's, BurstGPT's and Vidur's."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice, product
from typing import Annotated, NamedTuple

import msgspec

from kvrelay.bench.load.workload import Request
from kvrelay.errors import InvalidRequestError

LONGEST = 10**8
HEADING_WITHIN_LINES = 20
SKIPPED = re.compile(r'[\t,;"]*$|#(?!(N/A|[A-Z/0]+[!?]))')
"""This matches an empty row or a comment, but not a row that starts with a spreadsheet's error, such as #N/A."""

Lines = Iterator[tuple[int, str]]
Count = Annotated[int, msgspec.Meta(ge=0, le=LONGEST)]


class _JsonFormat(NamedTuple):
    name: str
    ticks_per_s: int
    block_tokens: int


class _CsvFormat(NamedTuple):
    name: str
    columns: tuple[str, str, str]
    """The columns hold the arrival time, the prompt's length and the answer's length."""
    has_dates: bool = False
    """If this is false, an arrival time is a number of seconds."""
    lists_failures: bool = False
    """If this is true, a row with no output tokens is a failed request, which is skipped."""


MOONCAKE = _JsonFormat("Mooncake", ticks_per_s=1000, block_tokens=512)
BAILIAN = _JsonFormat("Qwen-Bailian", ticks_per_s=1, block_tokens=16)
CSV_FORMATS = (
    _CsvFormat("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), has_dates=True),
    _CsvFormat("BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), lists_failures=True),
    _CsvFormat("Vidur", ("arrived_at", "num_prefill_tokens", "num_decode_tokens")),
)


class _JsonLine(msgspec.Struct):
    timestamp: float
    input_length: Count
    output_length: Count
    hash_ids: tuple[int, ...] | None = None
    chat_id: object = None
    parent_chat_id: object = None
    """Only Qwen-Bailian's lines have these two."""


class _BadLineError(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number}: {problem}")


def parse_trace(text: str | Iterable[str], name: str, limit: int | None = None) -> list[Request]:
    """Return the first `limit` requests of a text, or of its lines, in order of arrival and with the first at 0 s."""
    raw_lines = io.StringIO(text) if isinstance(text, str) else text
    stripped = (line.removeprefix("\N{BOM}").strip(" \n") for line in raw_lines)
    lines = ((number, line) for number, line in enumerate(stripped, 1) if not SKIPPED.match(line))
    if (first := next(lines, None)) is None:
        raise InvalidRequestError(f"{name} has no requests")
    if first[1].startswith("["):
        raise InvalidRequestError(f"{name} is a JSON list; a trace has one JSON object on each line")
    read = _json_requests if first[1].lstrip().startswith("{") else _csv_requests
    try:
        requests = sorted(islice(read(chain([first], lines)), limit), key=lambda request: request.at_s)
    except _BadLineError as error:
        raise InvalidRequestError(f"{name}, {error}") from None
    if not requests:
        raise InvalidRequestError(f"{name} has no requests")
    return [replace(request, at_s=request.at_s - requests[0].at_s) for request in requests]


def _json_requests(lines: Lines) -> Iterator[Request]:
    first_form = None
    for number, text in lines:
        try:
            line = msgspec.convert(json.loads(text), _JsonLine, strict=False)
        except json.JSONDecodeError as error:
            raise _BadLineError(number, f"is not JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise _BadLineError(number, str(error)) from None
        form = MOONCAKE if line.chat_id is None and line.parent_chat_id is None else BAILIAN
        first_form = first_form or form
        if form != first_form:
            raise _BadLineError(number, f"is in {form.name}'s form, and the lines before it in {first_form.name}'s")
        if not math.isfinite(line.timestamp):
            raise _BadLineError(number, f"timestamp should be a finite number, not {line.timestamp}")
        ids = line.hash_ids or ()
        blocks = math.ceil(line.input_length / form.block_tokens)
        if len(ids) > blocks:
            problem = f"has {len(ids)} hash_ids, but {line.input_length} tokens make {blocks} of {form.name}'s blocks"
            raise _BadLineError(number, f"{problem} of {form.block_tokens}")
        yield Request(line.input_length, line.output_length, line.timestamp / form.ticks_per_s, ids, form.block_tokens)


def _csv_requests(lines: Lines) -> Iterator[Request]:
    form, delimiter, heading = _find_heading(lines)
    indices = [_normalised(heading).index(name) for name in _normalised(form.columns)]
    for number, text in lines:
        cells = _cells(number, text, delimiter)
        if cells == heading:  # A repeated heading starts another file that was appended to this one.
            continue
        if len(cells) <= max(indices) or any(cells[len(heading) :]):
            raise _BadLineError(number, f"has {len(cells)} cells under a heading of {len(heading)}")
        when, prompt, output = (cells[index] for index in indices)
        request = Request(
            _count(number, form.columns[1], prompt),
            _count(number, form.columns[2], output),
            _date_s(number, when) if form.has_dates else _seconds(number, form.columns[0], when),
        )
        if request.output_tokens or not form.lists_failures:
            yield request


def _find_heading(lines: Lines) -> tuple[_CsvFormat, str, list[str]]:
    """Read up to the heading, and return its format, delimiter and cells. A spreadsheet may put a title above it."""
    first = next(lines)
    for number, text in islice(chain([first], lines), HEADING_WITHIN_LINES):
        for delimiter, form in product(",;\t|", CSV_FORMATS):
            cells = _cells(number, text, delimiter)
            if set(_normalised(form.columns)) <= set(_normalised(cells)):
                return form, delimiter, cells
    headings = ", ".join(f"{form.name}'s heading ({','.join(form.columns)})" for form in CSV_FORMATS)
    raise _BadLineError(first[0], f"should be {headings} or a request in JSON, not {first[1]!r:.80}")


def _normalised(heading: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s_]", "", cell).lower() for cell in heading]


def _cells(number: int, text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise _BadLineError(number, f"is not CSV: {error}") from None


def _count(number: int, column: str, cell: str) -> int:
    # In 1.000 the point may separate thousands, so only .0 and .00 are accepted as a fraction.
    if match := re.fullmatch(r"([0-9]{1,8})(\.00?)?", cell):
        return int(match[1])
    raise _BadLineError(number, f"{column} should be a whole number in digits alone, not {cell!r:.80}")


def _seconds(number: int, column: str, cell: str) -> float:
    if re.fullmatch(r"([0-9]{1,12}(\.[0-9]*)?|\.[0-9]+)([eE](-[0-9]+|\+?0?[0-9]))?", cell):
        return float(cell)
    raise _BadLineError(number, f"{column} should be a number of seconds such as 12.5, not {cell!r:.80}")


def _date_s(number: int, cell: str) -> float:
    try:
        if ":" in cell:  # A date without a time would make the whole trace arrive at once.
            when = datetime.fromisoformat(cell)
            return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    except ValueError:
        pass
    problem = f"TIMESTAMP should be like 2023-11-16 18:15:46.68, not {cell!r:.80}"
    raise _BadLineError(number, f"{problem}; a spreadsheet may have changed it")
