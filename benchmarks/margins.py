"""What notes in the margins cost beside a plain question, and that they are what a cold server would write.

Run as `python -m benchmarks.margins FILE`. Each question has a new tenant, so that it finds nothing cached.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from kvrelay.api.margins.prompts import Prompts
from kvrelay.api.request import Question
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.server import SMALL_MODEL, running_server
from kvrelay.client import Client, Options
from kvrelay.models.hub import locate
from kvrelay.results import Chunk, MarginNote
from kvrelay.tables import print_table

TOKENS, ROUNDS, TENANTS = 6000, 3, 16
QUESTION = "What does the Time Traveller say that the fourth dimension is?"
ANSWER: Options = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}


class Times(NamedTuple):
    first_sign_s: float
    first_token_s: float
    whole_s: float


def timed(events: Iterator[MarginNote | Chunk]) -> tuple[Times, list[MarginNote | Chunk]]:
    began_at = time.monotonic()
    arrivals = [(time.monotonic() - began_at, event) for event in events]
    first_token_s = next(at for at, event in arrivals if isinstance(event, Chunk))
    return Times(arrivals[0][0], first_token_s, arrivals[-1][0]), [event for _, event in arrivals]


def document_tokens_computed(events: list[MarginNote | Chunk], prompts: Prompts) -> int:
    """By the reports: what each prompt did not find cached, and anything that a decode worker computed again."""
    start, count = prompts.parting(0) - prompts.ends[0], 0
    requests = [(event.usage, event.report) for event in events if event.usage and event.report]
    for segment, (usage, report) in enumerate(requests):
        end = prompts.parting(min(segment, len(prompts.ends) - 1))
        count += max(0, end - max(usage.cached_tokens, start)) + report.tokens.computed
    return count


def main(book: Path) -> None:
    tokenizer = Tokenizer(locate(SMALL_MODEL))
    document = tokenizer.decode(tokenizer.encode_literally(book.read_text("utf-8-sig"))[:TOKENS])
    prompts = Prompts(tokenizer, Question(document=document, question=QUESTION), tokenizer.max_positions, 64)
    keys, tenants = [f"--api-key={number}:{number}" for number in range(TENANTS)], map(str, range(TENANTS))
    plain, margins, computed = list[Times](), list[Times](), set()
    with running_server(SMALL_MODEL, ["--device=cpu", *keys]) as server:
        for _ in range(ROUNDS):
            with Client(server.address, api_key=next(tenants)) as client:
                plain.append(timed(client.stream(prompts.for_answer([]), **ANSWER))[0])
            with Client(server.address, api_key=next(tenants)) as client:
                times, events = timed(client.ask(document, QUESTION, **ANSWER))
            margins.append(times)
            computed.add(document_tokens_computed(events, prompts))
        notes, equal = [event for event in events if isinstance(event, MarginNote)], 0
        for note in notes:
            with Client(server.address, api_key=next(tenants)) as client:
                cold = client.generate(prompts.for_note(note.index), max_tokens=64, temperature=0, route="local")
            equal += cold.choices[0].token_ids == note.token_ids and not cold.usage.cached_tokens

    rows = [
        (name, *(f"{median(column):.1f}" for column in zip(*runs, strict=True)))
        for name, runs in (("plain question", plain), ("with margins", margins))
    ]
    print_table(("seconds until", "the first note or token", "the answer starts", "it ends"), rows)
    ratio = median(ours.whole_s / theirs.whole_s for ours, theirs in zip(margins, plain, strict=True))
    print(f"Margins took {ratio:.2f} times as long, and computed {sorted(computed)} of {len(prompts.document)} tokens")
    print(f"{equal} of {len(notes)} notes equal their cold runs, and {sum(n.relevant for n in notes)} were kept")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
