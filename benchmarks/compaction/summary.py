"""Pools the scores of a model's passages, and estimates their means."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple, TypeVar

from benchmarks.compaction.records import Measure, Method, Quality, Record, Subject

Kind = TypeVar("Kind", bound=Record)


class Estimate(NamedTuple):
    mean: float
    error: float
    """This is the mean's standard error."""


def estimate(scores: Sequence[float]) -> Estimate:
    return Estimate(fmean(scores), stdev(scores) / sqrt(len(scores)) if len(scores) > 1 else 0.0)


def title(subject: Subject) -> str:
    return f"{subject.model.rpartition('/')[2]}, {subject.tokens:,} tokens of {subject.text}"


def by_title(records: Iterable[Kind]) -> dict[str, list[Kind]]:
    """Group the records whose subjects differ only in their passage."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record.subject):
        groups[title(record.subject)].append(record)
    return groups


def by_case(records: Iterable[Quality]) -> dict[tuple[Method, int], list[Quality]]:
    cases = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.ratio, record.method)):
        cases[record.method, record.ratio].append(record)
    return cases


def pooled(records: Iterable[Quality], measure: Measure) -> list[float]:
    return [score for record in records for score in record.scores[measure]]
