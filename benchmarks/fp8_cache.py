"""Compares an FP8 KV cache with a bfloat16 one: the time of a decode step, or with --text what it loses on a text."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.api.request import Prompt
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cache.keys import blocks_for
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.threads import use_threads
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.models.model import ScoredRows
from kvrelay.models.options import ModelOptions
from kvrelay.tables import print_table
from kvrelay.timing import best_s
from kvrelay.worker.cores import usable_cores

CONTEXTS = (512, 2048, 8000)
PASSAGE_TOKENS = 512
ROUNDS = 5


def time_decoding(models: list[Decoder]) -> None:
    pools = [model.new_pool(blocks_for(max(CONTEXTS))).layers for model in models]
    for layers in pools:
        values = torch.randn(layers[0].shape).to(layers[0].dtype)
        for layer in layers:
            layer.copy_(values)
    rows = []
    for context in (context for context in CONTEXTS if context <= models[0].spec.max_positions):
        span = Span(range(blocks_for(context)), context - 1, context)
        steps = [partial(model.forward, [1], [span], pool, [0]) for model, pool in zip(models, pools, strict=True)]
        rounds = [[best_s(step, tries=1) for step in steps] for _ in range(ROUNDS)]
        usual_s, fp8_s = map(min, zip(*rounds, strict=True))
        rows.append((f"{context:,}", f"{1000 * usual_s:.1f}", f"{1000 * fp8_s:.1f}", f"{usual_s / fp8_s:.2f}x"))
    print_table(("context", "bfloat16, ms", "fp8, ms", "speed"), rows)


def score(model: Decoder, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Return the logprobs [tokens - 1, vocabulary] after each token but the last, and the KV cache's magnitudes."""
    pages, parts = model.new_pool(blocks_for(len(tokens))).layers, []
    scored = ScoredRows([len(tokens) - 1], lambda _span, _row, logits: parts.append(logits.log_softmax(-1)))
    model.forward(tokens, [Span(range(len(pages[0])), 0, len(tokens))], pages, [], scored=scored)
    return torch.cat(parts), torch.stack(pages).float().abs()


def measure_loss(models: list[Decoder], tokens: list[int], passages: int) -> None:
    if len(tokens) < passages * PASSAGE_TOKENS:
        sys.exit(f"The text has {len(tokens)} tokens, and {passages * PASSAGE_TOKENS} are needed.")
    means, largest = [], 0.0
    for number in range(passages):
        passage = tokens[number * (len(tokens) // passages) :][:PASSAGE_TOKENS]
        (usual, sizes), (fp8, _) = (score(model, passage) for model in models)
        lost = (usual - fp8)[range(len(usual)), passage[1:]]
        divergence = (usual.exp() * (usual - fp8)).sum(-1)
        figures = (lost, divergence, usual.argmax(-1) == fp8.argmax(-1), sizes > torch.finfo(torch.float8_e4m3fn).max)
        means.append([figure.float().mean().item() for figure in figures])
        largest = max(largest, sizes.max().item())
    loss, kl, same, saturated = torch.tensor(means).mean(0).tolist()
    heading = ("loss, nats", "KL, nats", "same top-1", "largest key or value", "saturated")
    print_table(heading, [(f"{loss:.4f}", f"{kl:.4f}", f"{same:.1%}", f"{largest:.0f}", f"{saturated:.2%}")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="a UTF-8 text")
    parser.add_argument("--passages", type=int, default=8, help=f"how many of {PASSAGE_TOKENS} tokens to score")
    arguments = parser.parse_args()
    use_threads(len(usable_cores()))
    folder, kernels = locate(arguments.model), select_kernels("cpu", "bfloat16", "auto")
    models = [Decoder(folder, kernels, options) for options in (ModelOptions(), ModelOptions(kv_cache_dtype="fp8"))]
    if arguments.text:
        text = Prompt("--text", arguments.text.read_text("utf-8-sig"))
        measure_loss(models, Tokenizer(folder).encode(text, limit=sys.maxsize), arguments.passages)
    else:
        time_decoding(models)


if __name__ == "__main__":
    main()
