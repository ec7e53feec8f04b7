"""The benchmark's results. Each is one line of JSON, so that separate runs can be resumed and combined."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

Method = Literal["whole", "compacted", "grown", "first and last"]
Measure = Literal["KL", "quotations", "questions", "arguments", "strings"]


class Subject(Struct, frozen=True, order=True):
    """The model and the document that a result is for."""

    model: str
    tokens: int
    text: str
    passage: int


class Record(Struct, tag=True):
    subject: Subject


class Quality(Record):
    method: Method
    ratio: int
    state_bytes: int
    whole_bytes: int
    restore_s: float
    step_s: float
    whole_step_s: float
    scores: dict[Measure, list[float]]
    """Each measure has a score for each of its probes."""
    largest_share: float
    """This is the largest share of the whole state's bytes that any version of the context took."""


class Cost(Record):
    ratio: int
    prefill_s: float
    compact_s: float
    peak_bytes: int
    whole_bytes: int


class FirstToken(Struct):
    link_bytes_per_s: float | None
    setting: str
    seconds: float
    wire_bytes: int


class Served(Struct):
    """This record has one context's figures on a server. An uncompacted context has the ratio 1."""

    ratio: int
    create_s: float
    pool_bytes: int
    disk_bytes: int
    first_tokens: list[FirstToken] = []
    tpot_s: float = 0.0


class Serving(Record):
    contexts: list[Served]
    """The whole context is first."""


class Margins(Record):
    question: str
    expected: str
    plain: str
    with_notes: str
    notes: list[tuple[str, bool]]
    """Each note has its text, and whether it was kept."""


Kind = TypeVar("Kind", bound=Record)


class Results:
    """The records of some files. New records are appended to the first."""

    def __init__(self, files: list[Path]) -> None:
        self._file = files[0]
        self._records = [record for file in files for record in _read(file)]

    def of(self, kind: type[Kind], subject: Subject | None = None) -> list[Kind]:
        return [each for each in self._records if isinstance(each, kind) and subject in (None, each.subject)]

    def add(self, record: Record) -> None:
        self._records.append(record)
        with self._file.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")


def _read(file: Path) -> Iterable[Record]:
    try:
        return msgspec.json.Decoder(Quality | Cost | Serving | Margins).decode_lines(file.read_bytes())
    except (OSError, msgspec.DecodeError) as error:
        sys.exit(f"Cannot read results from {file}: {error}")
