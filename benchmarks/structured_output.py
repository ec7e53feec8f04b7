"""Compares the throughput of a burst of answers under JSON schemas with that of a free burst.

The two bursts have the same prompts, and each free answer is as long as its constrained one. They take turns on one
server. The prompts are cached after the first burst, so nearly all of the time goes to decoding, where masks cost most.
"""

import asyncio
import json
import time
from statistics import median
from typing import Any, NamedTuple

from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.client import AsyncClient, Options
from kvrelay.tables import print_table

ROUNDS = 7
BURSTS = (1, 32)
MAX_TOKENS = 96
TOPICS = (
    "a lighthouse keeper",
    "a night train",
    "a bakery",
    "a chess club",
    "a river",
    "a museum",
    "a robot",
    "a farm",
)
TEXT = {"type": "string"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = (
    record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}, story=TEXT),
    record(title={"type": "string", "maxLength": 60}, tags={"type": "array", "items": TEXT, "minItems": 6}),
    record(mood={"enum": ["calm", "busy", "sad"]}, date={"type": "string", "format": "date"}, summary=TEXT),
    record(items={"type": "array", "minItems": 3, "items": record(name=TEXT, price={"type": "number"})}),
)


class Burst(NamedTuple):
    lengths: list[int]
    tokens_per_s: float


async def burst(client: AsyncClient, requests: list[Options]) -> Burst:
    async def answer(index: int, options: Options) -> int:
        topic = TOPICS[index // len(SCHEMAS) % len(TOPICS)]
        question = f"Describe {topic} in JSON with this schema: {json.dumps(SCHEMAS[index % len(SCHEMAS)])}"
        sampling: Options = {"temperature": 1.0, "seed": index}
        result = await client.generate([{"role": "user", "content": question}], **sampling | options)
        return len(result.choices[0].token_ids)

    began_at = time.monotonic()
    lengths = await asyncio.gather(*(answer(index, options) for index, options in enumerate(requests)))
    return Burst(lengths, sum(lengths) / (time.monotonic() - began_at))


async def compare(address: str, size: int) -> tuple[str, ...]:
    constrained: list[Options] = [
        {"max_tokens": MAX_TOKENS, "structured_outputs": {"json": SCHEMAS[index % len(SCHEMAS)]}}
        for index in range(size)
    ]
    async with AsyncClient(address) as client:
        lengths = (await burst(client, constrained)).lengths
        free: list[Options] = [{"max_tokens": length, "ignore_eos": True} for length in lengths]
        kinds = {"free": free, "constrained": constrained}
        rates: dict[str, list[float]] = {kind: [] for kind in kinds}
        for number in range(ROUNDS):
            for kind in reversed(kinds) if number % 2 else kinds:
                rates[kind].append((await burst(client, kinds[kind])).tokens_per_s)
    ratios = [masked / unmasked for masked, unmasked in zip(rates["constrained"], rates["free"], strict=True)]
    medians = (f"{median(rates[kind]):.0f}" for kind in kinds)
    return str(size), str(sum(lengths)), *medians, f"{median(ratios):.0%}", f"{min(ratios):.0%} to {max(ratios):.0%}"


def main() -> None:
    with running_server(SMALL_MODEL, ["--device=cpu", ONE_TOKEN_A_STEP]) as server:
        rows = [asyncio.run(compare(server.address, size)) for size in BURSTS]
    print_table(("requests", "tokens", "free, tokens/s", "constrained, tokens/s", "median ratio", "range"), rows)


if __name__ == "__main__":
    main()
