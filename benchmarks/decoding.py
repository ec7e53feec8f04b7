"""What the benchmarks of lossy formats share: the text that they score, and the timing of a forward pass."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from kvrelay.api.request import Prompt
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cache.keys import blocks_for
from kvrelay.cli.reading import read_text
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder
from kvrelay.timing import best_s

PASSAGE_TOKENS = 512


def read_tokens(text: Path, model_folder: Path, passages: int) -> list[int]:
    """Return all of a text's tokens, or exit if they are too few for this many passages."""
    tokens = Tokenizer(model_folder).encode(Prompt(str(text), read_text(text)), limit=sys.maxsize)
    if len(tokens) < passages * PASSAGE_TOKENS:
        sys.exit(f"The text has {len(tokens)} tokens, and {passages * PASSAGE_TOKENS} are needed.")
    return tokens


def forward_times(models: Mapping[str, Decoder], context: int, rounds: int) -> dict[str, list[float]]:
    """Time the forward pass of one stream's decode step over a random KV cache. The models take turns in each round."""
    span, steps = Span(range(blocks_for(context)), context - 1, context), {}
    for name, model in models.items():
        pages = model.new_pool(len(span.blocks)).layers
        values = torch.randn(pages[0].shape).to(pages[0].dtype)
        for layer in pages:
            layer.copy_(values)
        steps[name] = partial(model.forward, [1], [span], pages, [0])
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(best_s(step, tries=1))
    return times
