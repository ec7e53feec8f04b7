"""Measures how each encoding changes a model's predictions on a text: `python -m kvrelay.bench.quality FILE`."""

import argparse
import sys

import torch
from torch import Tensor

from kvrelay.api.request import Prompt
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.keys import Encoding, blocks_for
from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.tables import print_table
from kvrelay.transport.codecs import decode, encode

MODELS = (SMALL_MODEL, "openai-community/gpt2")
RESTORED = 512  # A passage has this many restored tokens,
SCORED = 128  # followed by this many whose predictions are scored.
PASSAGES = 8
BLOCKS = list(range(blocks_for(RESTORED + SCORED)))
ENCODINGS: tuple[Encoding, ...] = ("plain", "int8", "fp8", "coarse")


class Passage:
    def __init__(self, model: Decoder, tokens: list[int]) -> None:
        self._model = model
        self._tokens = tokens
        self._store = PageStore(model.states, len(BLOCKS), torch.device("cpu"))
        self._inputs: dict[int, Tensor] = {}
        self._span = Span(BLOCKS, 0, RESTORED)
        model.forward(tokens[:RESTORED], [self._span], self._store.layers, [], self._inputs.__setitem__)
        self._computed = [layer.clone() for layer in self._store.layers]

    def logprobs(self, form: str, encoding: Encoding) -> Tensor:
        """Restore the first tokens in this form and encoding, and return the logprobs at each scored position."""
        model, pages = self._model, self._store.layers
        for layer, computed in enumerate(self._computed):
            pages[layer].copy_(_round_trip(computed, model.states[layer], encoding) if form == "kv" else computed)
            if form == "hidden" and layer:
                hidden = _round_trip(self._inputs[layer], model.hidden_states[layer - 1], encoding)
                model.project_layer(layer, hidden, model.batch([self._span]), pages)
        spans = [Span(BLOCKS, position, position + 1) for position in range(RESTORED, RESTORED + SCORED)]
        return model.forward(self._tokens[RESTORED:], spans, pages, range(SCORED)).log_softmax(-1)


def _round_trip(values: Tensor, state: LayerState, encoding: Encoding) -> Tensor:
    plain = values.flatten().view(torch.uint8)
    return decode(encoding, encode(encoding, plain, [state]), [state], len(plain)).view(values.dtype).view_as(values)


def compare(name: str, text: str) -> list[tuple[str, ...]]:
    folder = locate(name)
    length = RESTORED + SCORED
    tokens = Tokenizer(folder).encode(Prompt("FILE", text), limit=sys.maxsize)
    if len(tokens) < PASSAGES * length:
        sys.exit(f"The text has {len(tokens)} tokens, and {PASSAGES * length} are needed.")
    exact_model, model = (Decoder(folder, select_kernels("cpu", dtype)) for dtype in ("float32", "bfloat16"))
    scores: dict[tuple[str, Encoding], list[Tensor]] = {(f, e): [] for f in ("kv", "hidden") for e in ENCODINGS}
    del scores["hidden", "coarse"]  # A progressive restore sends hidden states exact.
    for number in range(PASSAGES):
        start = number * (len(tokens) // PASSAGES)
        exact = Passage(exact_model, tokens[start : start + length]).logprobs("kv", "plain")
        passage = Passage(model, tokens[start : start + length])
        for key, results in scores.items():
            logprobs = passage.logprobs(*key)
            divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
            results.append(torch.stack((divergence, (exact.argmax(-1) == logprobs.argmax(-1)).float().mean())))
    means = {key: torch.stack(results).mean(0) for key, results in scores.items()}
    return [(name, *key, f"{divergence:.1e}", f"{agreement:.1%}") for key, (divergence, agreement) in means.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", type=argparse.FileType(encoding="utf-8-sig"), help="a UTF-8 text")
    try:
        text = parser.parse_args().file.read()
    except UnicodeDecodeError as error:
        parser.error(f"FILE is not UTF-8 text ({error.reason}); save it as UTF-8")
    print_table(("model", "form", "encoding", "KL, nats", "top-1"), [row for m in MODELS for row in compare(m, text)])


if __name__ == "__main__":
    main()
