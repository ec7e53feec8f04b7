"""Asks a server each question on a document twice: through `ask`, and with the same final prompt but no notes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.compaction.documents import Document
from benchmarks.compaction.facts import Question
from benchmarks.compaction.records import Margins, Results, Subject
from kvrelay.api import request
from kvrelay.api.margins.prompts import Prompts
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.server import running_server
from kvrelay.client import Client
from kvrelay.results import Chunk, MarginNote

SEGMENT_TOKENS = 1024
ANSWER_TOKENS = 48
QUESTIONS_AT_ONCE = 8


def measure_margins(subject: Subject, document: Document, tokenizer: Tokenizer, results: Results) -> None:
    done = {record.question for record in results.of(Margins, subject)}
    missing = [question for question in document.questions if question.text not in done]
    text = tokenizer.decode(document.tokens)
    segment_tokens = min(SEGMENT_TOKENS, subject.tokens * 3 // 5)  # A short document still gets two notes.

    def ask_twice(client: Client, question: Question) -> Margins:
        asked = request.Question(document=text, question=question.text, segment_tokens=segment_tokens)
        prompt = Prompts(tokenizer, asked, tokenizer.max_positions, ANSWER_TOKENS).for_answer([])
        events = list(
            client.ask(text, question.text, segment_tokens=segment_tokens, max_tokens=ANSWER_TOKENS, temperature=0)
        )
        plain = client.generate(prompt, max_tokens=ANSWER_TOKENS, temperature=0).text
        with_notes = "".join(event.text for event in events if isinstance(event, Chunk))
        notes = [(event.text, event.relevant) for event in events if isinstance(event, MarginNote)]
        return Margins(subject, question.text, question.answer.strip(), plain, with_notes, notes)

    if not missing:
        return
    with (
        TemporaryDirectory() as state_dir,
        running_server(subject.model, ["--device=cpu", f"--state-dir={state_dir}"]) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(QUESTIONS_AT_ONCE) as threads,
    ):
        for record in threads.map(partial(ask_twice, client), missing):
            results.add(record)
            print(f"Did {subject.text}: {record.question}", file=sys.stderr)
