"""Measures the throughput of a burst that mixes LoRA adapters, as a ratio to the base model's on the same server.

Run it as `python -m benchmarks.lora [MODEL] [FLAGS FOR SERVE]`.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from benchmarks.turns import ratio_with_range
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.client import AsyncClient
from kvrelay.models.config import read_spec
from kvrelay.models.hub import ADAPTER_FILE, locate
from kvrelay.models.lora.files import CONFIG_FILE
from kvrelay.models.sites import lora_sites
from kvrelay.models.spec import ModelSpec
from kvrelay.tables import print_table

BASE = "the base model"


def write_adapter(spec: ModelSpec, rank: int, folder: Path) -> Path:
    """Write a random adapter on every linear layer that can take one."""
    tensors = {}
    for module, site in lora_sites(spec).items():
        outputs, inputs = site.shape
        tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
        tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_FILE)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    return folder


async def burst(client: AsyncClient, models: Sequence[str | None], vocab_size: int, shape: argparse.Namespace) -> float:
    """Send new prompts all at once, to the models in turn, and return the output tokens a second."""
    prompts = [random.choices(range(vocab_size), k=shape.prompt_tokens) for _ in range(shape.requests)]
    began_at = time.monotonic()
    answers = await asyncio.gather(
        *(
            client.generate(prompt, model=model, max_tokens=shape.output_tokens, temperature=0, ignore_eos=True)
            for prompt, model in zip(prompts, itertools.cycle(models))
        )
    )
    return sum(answer.usage.completion_tokens for answer in answers) / (time.monotonic() - began_at)


async def measure(address: str, spec: ModelSpec, scratch: Path, shape: argparse.Namespace) -> None:
    names = [f"adapter-{number}" for number in range(shape.adapters)]
    mixes: dict[str, Sequence[str | None]] = {
        BASE: [None],
        f"{len(names)} adapters and the base model": [*names, None],
        "one adapter": names[:1],
    }
    rates: dict[str, list[float]] = {mix: [] for mix in mixes}
    async with AsyncClient(address) as client:
        for name in names:
            await client.load_lora(name, write_adapter(spec, shape.rank, scratch / name))
        await burst(client, [*names, None], spec.vocab_size, shape)  # The first burst warms the server up.
        for number in range(shape.rounds):
            for mix in reversed(mixes) if number % 2 else mixes:
                rates[mix].append(await burst(client, mixes[mix], spec.vocab_size, shape))
    print(f"{shape.requests} requests of {shape.prompt_tokens} + {shape.output_tokens} tokens, rank {shape.rank}")
    print_table(
        ("requests for", "output tokens/s", "ratio to the base model"),
        ((mix, f"{median(own):.0f}", ratio_with_range(own, rates[BASE])) for mix, own in rates.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    defaults = {"adapters": 4, "rank": 16, "requests": 20, "prompt-tokens": 128, "output-tokens": 64, "rounds": 5}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    shape, serve_flags = parser.parse_known_args()
    spec = read_spec(locate(shape.model, weights=False))
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_server(shape.model, [ONE_TOKEN_A_STEP, f"--state-dir={scratch}/state", *serve_flags]) as server,
    ):
        asyncio.run(measure(server.address, spec, Path(scratch), shape))


if __name__ == "__main__":
    main()
