"""Measures what speculation gains on several kinds of text, and checks that it changes no token.

One colocated server runs with `--speculation off`, one with the default, and one with `--draft-model` if that is given.
They take turns at the same requests. No server sees a request twice, so none can draft from its own earlier answer.
"""

import argparse
import asyncio
import colorsys
import fnmatch
import inspect
import json
import random
import shlex
import textwrap
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.bench.server import SMALL_MODEL, running_server
from kvrelay.cli.reading import read_text
from kvrelay.client import AsyncClient
from kvrelay.results import Completion
from kvrelay.tables import print_table

MAX_TOKENS = 192
BURST = 32
SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
EDITS = (
    (shlex.quote, "Rename the argument `s` to `text`"),
    (colorsys.rgb_to_hsv, "Add type annotations"),
    (fnmatch.filter, "Rename the variable `result` to `matches`"),
    (colorsys.hls_to_rgb, "Add a docstring"),
    (textwrap.indent, "Rename the argument `prefix` to `margin`"),
    (colorsys.hsv_to_rgb, "Remove the comments"),
)


class Run(NamedTuple):
    answers: list[Completion]
    seconds: float
    """The time of the answers' decoding, or of a whole burst."""


Trial = Callable[[AsyncClient], Awaitable[Run]]


def seed_for(prompt: object) -> int:
    """Requests with one seed have the same noise, so their answers would resemble each other."""
    return zlib.crc32(repr(prompt).encode())


async def alone(client: AsyncClient, prompt: Any, max_tokens: int = MAX_TOKENS, **options: Any) -> Run:
    answer = await client.generate(prompt, max_tokens=max_tokens, seed=seed_for(prompt), **options)
    return Run([answer], answer.report.ms.decode / 1000)


async def conversation(client: AsyncClient, questions: list[str]) -> Run:
    messages, turns = [], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        turns.append(await alone(client, messages, **SAMPLED))
        messages.append({"role": "assistant", "content": turns[-1].answers[0].choices[0].text})
    return Run([turn.answers[0] for turn in turns], sum(turn.seconds for turn in turns))


async def burst(client: AsyncClient, prompts: list[str]) -> Run:
    began_at = time.monotonic()
    runs = await asyncio.gather(*(alone(client, prompt, 64, ignore_eos=True, **SAMPLED) for prompt in prompts))
    return Run([run.answers[0] for run in runs], time.monotonic() - began_at)


def workloads(book: str, chats: list[list[str]], count: int) -> Iterator[tuple[str, list[Trial]]]:
    words, chance = book.split(), random.Random(0)

    def passage(length: int) -> list[str]:
        start = chance.randrange(len(words) - length)
        return words[start : start + length]

    quoted = [passage(250) for _ in range(count)]
    quotes = [f"{' '.join(text)}\n\nThe same text again:\n\n{' '.join(text[:12])}" for text in quoted]
    yield "quoting", [partial(alone, prompt=quote, temperature=0.0, ignore_eos=True) for quote in quotes]
    noise = [[chance.randrange(1000, 30_000) for _ in range(256)] for _ in range(count)]
    yield "random", [partial(alone, prompt=tokens, temperature=2.0, ignore_eos=True) for tokens in noise]
    yield "burst", [partial(burst, prompts=[" ".join(passage(12)) for _ in range(BURST)]) for _ in range(count)]
    yield "chat", [partial(conversation, questions=turns) for turns in chats[:: max(1, len(chats) // count)][:count]]
    edits = [f"{ask}, and give the whole function.\n\n```python\n{inspect.getsource(code)}```" for code, ask in EDITS]
    yield "code", [partial(alone, prompt=[{"role": "user", "content": e}], **SAMPLED) for e in edits[:count]]


async def compare(name: str, trials: list[Trial], clients: dict[str, AsyncClient]) -> list[tuple[str, ...]]:
    runs: dict[str, list[Run]] = {server: [] for server in clients}
    for number, trial in enumerate(trials):
        for server in reversed(clients) if number % 2 else clients:
            runs[server].append(await trial(clients[server]))
    rows: list[tuple[str, ...]] = []
    plain = runs.pop("off")
    plain_s, expected = sum(run.seconds for run in plain), [a.choices for run in plain for a in run.answers]
    for server, own in runs.items():
        answers = [answer for run in own for answer in run.answers]
        gains = [other.seconds / run.seconds for other, run in zip(plain, own, strict=True) if run.seconds]
        tokens = sum(answer.usage.completion_tokens for answer in answers)
        drafts = [answer.report.speculation for answer in answers]
        counts = (tokens, sum(each.drafted for each in drafts), sum(each.accepted for each in drafts))
        speed = (f"{tokens / plain_s:.1f}", f"{plain_s / sum(run.seconds for run in own):.2f}")
        is_same = [answer.choices for answer in answers] == expected
        rows.append((name, server, *map(str, counts), *speed, f"{min(gains):.2f} to {max(gains):.2f}", str(is_same)))
    return rows


async def measure(addresses: dict[str, str], arguments: argparse.Namespace) -> list[tuple[str, ...]]:
    book = read_text(arguments.book)
    chats = [json.loads(line)["turns"] for line in read_text(arguments.chats).splitlines()]
    rows = []
    async with AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(AsyncClient(at)) for name, at in addresses.items()}
        for client in clients.values():
            await alone(client, "Warm up.", max_tokens=32, ignore_eos=True)
        for name, trials in workloads(book, chats, arguments.trials):
            if name in (arguments.only or [name]):
                rows += await compare(name, trials, clients)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path, help="a long text")
    parser.add_argument("chats", type=Path, help="JSON lines with a user's \"turns\", as MT-Bench's question.jsonl has")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument("--flags", default="", help="more flags for every server")
    parser.add_argument("--trials", type=int, default=8, help="of each workload")
    parser.add_argument("--only", nargs="+", choices=("quoting", "random", "burst", "chat", "code"))
    arguments = parser.parse_args()
    flags = {"off": ["--speculation=off"], "suffix": []}
    if arguments.draft_model:
        flags["draft model"] = [f"--draft-model={arguments.draft_model}"]
    common = ["--device=cpu", "--prefill=0", "--pool-tokens=4096", *shlex.split(arguments.flags)]
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running_server(arguments.model, common + f)) for name, f in flags.items()}
        rows = asyncio.run(measure({name: server.address for name, server in servers.items()}, arguments))
    print_table(("text", "drafter", "tokens", "drafted", "accepted", "off, tokens/s", "gain", "range", "same"), rows)


if __name__ == "__main__":
    main()
