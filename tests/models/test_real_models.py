"""Published checkpoints against transformers. They are downloaded on first use."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.keys import blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.engine.engine import Engine
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from tests.support.engines import KERNEL_SETS, run, tokens_of, transformers_greedy
from tests.support.texts import PASSAGE

pytestmark = pytest.mark.slow


def peer(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def test_pythia_equals_transformers_in_float32():
    folder = locate("EleutherAI/pythia-160m")
    prompt = AutoTokenizer.from_pretrained(folder).encode(PASSAGE)
    engine = Engine(Decoder(folder, select_kernels("cpu", "float32")), 256, chunk_tokens=100)
    assert tokens_of(run(engine, prompt, max_tokens=32)) == transformers_greedy(peer(folder, torch.float32), prompt, 32)


@pytest.fixture(scope="module", params=[SMALL_MODEL, "distilbert/distilgpt2", "EleutherAI/pythia-160m"])
def baseline(request):
    folder = locate(request.param)
    text = AutoTokenizer.from_pretrained(folder).encode(PASSAGE)
    with torch.no_grad():
        exact, rounded = (
            peer(folder, dtype)(torch.tensor([text])).logits[0].float().log_softmax(-1)
            for dtype in (torch.float32, torch.bfloat16)
        )
    return folder, text, exact, rounded


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_bf16_logprobs_are_as_near_to_float32_as_transformers_own(baseline, kernels):
    folder, text, exact, rounded = baseline
    model = Decoder(folder, select_kernels("cpu", "bfloat16", kernels))
    blocks = list(range(blocks_for(len(text))))
    store = PageStore(model.states, len(blocks), torch.device("cpu"))
    # A span for each position gives logits for each, as decode steps would.
    spans = [Span(blocks, position, position + 1) for position in range(len(text))]
    ours = model.forward(text, spans, store.layers, range(len(text))).log_softmax(-1)

    def error(logprobs):
        """Mean absolute error, weighted by each token's probability."""
        return float((exact.exp() * (logprobs - exact).abs()).sum(-1).mean())

    print(f"{kernels}: {error(ours):.4f} against transformers' {error(rounded):.4f}")
    assert error(ours) <= 1.5 * error(rounded)
