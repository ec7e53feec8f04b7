"""Cuts a document's tokens into segments. Nothing is tokenized again, so the segments add up to the document."""

import re
from collections.abc import Callable, Sequence

from kvrelay.api.tokenization.encoding import BROKEN_CHARACTER

Decode = Callable[[Sequence[int]], str]

NEIGHBOURS = 8
"""How many tokens on each side of a cut are decoded to score it."""
CLOSING = "[\"')\\]*_\u2019\u201d\u00bb\u300d\u300f\uff09]*"
FULL_STOP = re.compile(f"[.!?\u2026\u061f\u06d4\u0964]{CLOSING}(?P<space>\\s*)$")
STOP_WITHOUT_SPACE = re.compile(f"[\u3002\uff01\uff1f]{CLOSING}\\s*$")
ABBREVIATION = re.compile(r"\b([A-Z]|Mrs?|Ms|Dr|Prof|St|No|Fig|vs|e\.g|i\.e)\.\s*$")
GOES_ON = re.compile("[\"')\\]\u2019\u201d\u00bb\u300d\u300f\uff09.!?]")


def segment_ends(tokens: Sequence[int], most: int, decode: Decode) -> list[int]:
    """Return each segment's end: the last sentence end within `most` tokens, or else a line's end, or a word's."""
    ends = [0]
    while len(tokens) - ends[-1] > most:
        best = (-1, 0)
        for end in range(ends[-1] + most, ends[-1], -1):
            before = decode(tokens[max(0, end - NEIGHBOURS) : end])
            score = _cut_score(before, _text_after(tokens, end, decode))
            best = max(best, (score, end))
            if score == SENTENCE:
                break
        ends.append(best[1])
    return [*ends[1:], len(tokens)]


def _text_after(tokens: Sequence[int], end: int, decode: Decode) -> str:
    """Decode the text after a cut. The token before it is included, as some tokenizers drop a first token's space."""
    return decode(tokens[end - 1 : end + NEIGHBOURS]).removeprefix(decode(tokens[end - 1 : end]))


SENTENCE, LINE, WORD, CHARACTER, BYTE = range(4, -1, -1)


def _cut_score(before: str, after: str) -> int:
    if before.endswith(BROKEN_CHARACTER):
        return BYTE
    if _ends_sentence(before, after):
        return SENTENCE
    if before.endswith("\n") or after.startswith("\n"):
        return LINE
    return WORD if before[-1:].isspace() or after[:1].isspace() else CHARACTER


def _ends_sentence(before: str, after: str) -> bool:
    if STOP_WITHOUT_SPACE.search(before):
        return not GOES_ON.match(after)
    stop = FULL_STOP.search(before)
    spaced = stop and (stop["space"] or after[:1].isspace())
    return bool(spaced) and not (ABBREVIATION.search(before) or after.lstrip()[:1].islower())
