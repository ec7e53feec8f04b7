"""Compares an FP8 KV cache with a bfloat16 one: the time of a decode step, or with --text what it loses on a text."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.decoding import PASSAGE_TOKENS, forward_times, read_tokens
from kvrelay.cache.keys import blocks_for
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.threads import use_threads
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.models.model import ScoredRows
from kvrelay.models.options import ModelOptions
from kvrelay.tables import print_table
from kvrelay.worker.cores import usable_cores

CONTEXTS = (512, 2048, 8000)
ROUNDS = 5


def time_decoding(models: dict[str, Decoder]) -> None:
    rows = []
    for context in (context for context in CONTEXTS if context <= models["fp8"].spec.max_positions):
        usual_s, fp8_s = map(min, forward_times(models, context, ROUNDS).values())
        rows.append((f"{context:,}", f"{1000 * usual_s:.1f}", f"{1000 * fp8_s:.1f}", f"{usual_s / fp8_s:.2f}x"))
    print_table(("context", "bfloat16, ms", "fp8, ms", "speed"), rows)


def score(model: Decoder, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Return the logprobs [tokens - 1, vocabulary] after each token but the last, and the KV cache's magnitudes."""
    pages, parts = model.new_pool(blocks_for(len(tokens))).layers, []
    scored = ScoredRows([len(tokens) - 1], lambda _span, _row, logits: parts.append(logits.log_softmax(-1)))
    model.forward(tokens, [Span(range(len(pages[0])), 0, len(tokens))], pages, [], scored=scored)
    return torch.cat(parts), torch.stack(pages).float().abs()


def measure_loss(models: dict[str, Decoder], tokens: list[int], passages: int) -> None:
    means, largest = [], 0.0
    for number in range(passages):
        passage = tokens[number * (len(tokens) // passages) :][:PASSAGE_TOKENS]
        (usual, sizes), (fp8, _) = (score(model, passage) for model in models.values())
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
    options = {"bfloat16": ModelOptions(), "fp8": ModelOptions(kv_cache_dtype="fp8")}
    models = {name: Decoder(folder, kernels, own) for name, own in options.items()}
    if arguments.text:
        measure_loss(models, read_tokens(arguments.text, folder, arguments.passages), arguments.passages)
    else:
        time_decoding(models)


if __name__ == "__main__":
    main()
