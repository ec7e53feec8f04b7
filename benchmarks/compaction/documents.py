"""Makes a document from a passage of a text, with the probes that are scored on it. No model takes part in this."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.compaction.facts import MOST_FACTS, Question, draw_facts, draw_strings
from benchmarks.compaction.records import Measure
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cli.reading import read_text

FOLLOWING_TOKENS = 256
QUOTED_TOKENS, CONTINUED_TOKENS = 10, 20
"""A quotation's first tokens are given, and its other tokens are scored."""
SENTENCE_END, LINE_END = re.compile(r"(?<=[.!?])(?=\s)"), re.compile(r"(?<=\S)(?=\n)")
FUNCTION = re.compile(r"def (\w+)\((self,|cls,)?( ?\w+)?")


class Probe(NamedTuple):
    """The model reads the document and then `prompt`, and should go on with `answer`."""

    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Document:
    tokens: list[int]
    following: list[int]
    """The text goes on with these tokens. Compacting never sees them."""
    questions: list[Question]
    probes: dict[Measure, list[Probe]]


def make_document(tokenizer: Tokenizer, file: Path, length: int, passage: int) -> Document:
    """Return a document of `length` tokens. A file whose name ends in .py is code, and any other is prose."""
    encode, is_code = tokenizer.encode_literally, file.suffix == ".py"
    rng = Random(f"{file.name} {length} {passage}")
    count = min(2 + length // 256, MOST_FACTS // 4)
    facts, strings = draw_facts(4 * count, rng), draw_strings(count, rng)
    pairs = [f"{one.sentence} {other.sentence}" for one, other in zip(facts[::2], facts[1::2], strict=True)]
    plants = rng.sample(pairs + [string.sentence for string in strings], 3 * count)
    planted = [encode(("\n# " if is_code else " ") + plant) for plant in plants]
    units = map(encode, (LINE_END if is_code else SENTENCE_END).split(_body(read_text(file))))
    tokens, sites = _plant(_after(units, passage * length), planted, length)
    if len(tokens) < length + FOLLOWING_TOKENS:
        sys.exit(f"{file} is too short for passage {passage} of {length} tokens.")
    if len(sites) < len(planted) or sites[-1].stop > length:
        sys.exit(f"{length} tokens are too few to hold the planted facts and strings.")

    def probe(question: Question) -> Probe:
        line = "\n# " if is_code else "\n"
        asked = f"Q: {question.text}{line}A: " if question.text else ""
        return Probe(encode(f"\n{line}{asked}{question.cue}"), encode(question.answer))

    tokens, following = tokens[:length], tokens[length : length + FOLLOWING_TOKENS]
    probes: dict[Measure, list[Probe]] = {
        "quotations": [
            Probe(encode("\n\n") + quoted[:QUOTED_TOKENS], quoted[QUOTED_TOKENS:])
            for quoted in _quotations(tokens, sites, 2 * count)
        ],
        "questions": [probe(fact.question) for fact in facts],
        "arguments": [probe(question) for question in _arguments(tokenizer.decode(tokens))],
        "strings": [probe(string.question) for string in strings],
    }
    return Document(tokens, following, [fact.question for fact in facts], probes)


def _body(text: str) -> str:
    """Drop about the first tenth of a text, which has its front matter or its imports."""
    return text[len(text) // 10 :].partition("\n\n")[2]


def _after(units: Iterator[list[int]], tokens: int) -> Iterator[list[int]]:
    while tokens > 0 and (unit := next(units, None)) is not None:
        tokens -= len(unit)
    return units


def _plant(units: Iterator[list[int]], planted: list[list[int]], length: int) -> tuple[list[int], list[range]]:
    """Spread the plants between sentences or lines, over the first nine tenths. Return the tokens and their places."""
    tokens: list[int] = []
    sites: list[range] = []
    spacing = 0.9 * length / len(planted)
    for unit in units:
        while len(sites) < len(planted) and len(tokens) + len(unit) > (len(sites) + 1) * spacing:
            plant = planted[len(sites)]
            sites.append(range(len(tokens), len(tokens) + len(plant)))
            tokens += plant
        tokens += unit
        if len(tokens) >= length + FOLLOWING_TOKENS:
            break
    return tokens, sites


def _quotations(tokens: list[int], sites: list[range], most: int) -> list[list[int]]:
    """Return evenly chosen runs of the middle half. They overlap neither each other nor a plant."""
    size, first, last = QUOTED_TOKENS + CONTINUED_TOKENS, len(tokens) // 4, len(tokens) * 3 // 4
    gaps = [(max(before.stop, first), min(after.start, last)) for before, after in pairwise(sites)]
    starts = [start for begin, end in gaps for start in range(begin, end - size + 1, size)]
    count = min(most, len(starts))
    return [tokens[starts[number * len(starts) // count] :][:size] for number in range(count)]


def _arguments(code: str) -> list[Question]:
    """Ask for the first argument of each function that has one, and whose name no other function has."""
    functions = FUNCTION.findall(code)
    counts = Counter(name for name, _, _ in functions)
    return [
        Question(f"Which arguments does {name} take?", f"It is called as {name}({receiver}", argument)
        for name, receiver, argument in functions
        if argument not in ("", "self") and counts[name] == 1
    ]
