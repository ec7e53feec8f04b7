"""Measures the time of a question with margin notes, against that of a plain question.

Run it as `python -m benchmarks.margins FILE`. Each question has a new tenant, so that it finds nothing cached.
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
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.cli.reading import read_text
from kvrelay.client import Client, Options
from kvrelay.models.hub import locate
from kvrelay.results import Chunk, MarginNote
from kvrelay.tables import print_table

DOCUMENT_TOKENS = 3000
ROUNDS = 3
QUESTION = "What does the Time Traveller say that the fourth dimension is?"
ANSWER: Options = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}


class Times(NamedTuple):
    first_event_s: float
    ttft_s: float
    total_s: float


def timed(events: Iterator[MarginNote | Chunk]) -> Times:
    began_at = time.monotonic()
    arrivals = [(time.monotonic() - began_at, event) for event in events]
    ttft_s = next(at for at, event in arrivals if isinstance(event, Chunk))
    return Times(arrivals[0][0], ttft_s, arrivals[-1][0])


def main(book: Path) -> None:
    tokenizer = Tokenizer(locate(SMALL_MODEL))
    document = tokenizer.decode(tokenizer.encode_literally(read_text(book))[:DOCUMENT_TOKENS])
    prompts = Prompts(tokenizer, Question(document=document, question=QUESTION), tokenizer.max_positions, 64)
    keys = [f"--api-key={number}:{number}" for number in range(2 * ROUNDS)]
    plain = []
    margins = []
    with running_server(SMALL_MODEL, ["--device=cpu", ONE_TOKEN_A_STEP, *keys]) as server:
        for number in range(ROUNDS):
            with Client(server.address, api_key=str(2 * number)) as client:
                plain.append(timed(client.stream(prompts.for_answer([]), **ANSWER)))
            with Client(server.address, api_key=str(2 * number + 1)) as client:
                margins.append(timed(client.ask(document, QUESTION, **ANSWER)))
    rows = [
        (name, *(f"{median(column):.1f}" for column in zip(*runs, strict=True)))
        for name, runs in (("plain question", plain), ("with margins", margins))
    ]
    print_table(("seconds until", "the first note or token", "the answer starts", "the answer ends"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
