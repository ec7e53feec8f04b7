"""The tuned back end's dense families against transformers, on tiny random weights."""

import copy

import pytest
import torch

from kvrelay.cache.pages import Pages, PageStore
from kvrelay.engine.engine import Engine
from kvrelay.kernels.batch import Span
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.kernels.select import select_kernels, vector_sets
from kvrelay.models.decoder import Decoder
from tests.support import tiny
from tests.support.engines import KERNEL_SETS, load, run, tokens_of, transformers_greedy


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


VARIANTS = {
    "llama": ("llama", {}),
    "llama tied, biased, multi-head": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "llama linear": ("llama", rope("linear", factor=4.0)),
    "llama dynamic": ("llama", rope("dynamic", factor=4.0)),
    "llama yarn": ("llama", rope("yarn", factor=16.0, original_max_position_embeddings=64)),
    "llama llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "llama longrope": (
        "llama",
        rope("longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=256),
    ),
    "mistral windowed": ("mistral", {"sliding_window": 40, "head_dim": 24}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2 windowed later": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "gpt2 scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 72}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox in series": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
}
PROMPT = tiny.prompt(150, "families")


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    family, changes = VARIANTS[request.param]
    model = tiny.random_model(family, **changes)
    folder = tmp_path_factory.mktemp(family)
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_greedy_tokens_and_logprobs_equal_transformers(variant, kernels):
    model, folder = variant
    events = run(Engine(load(folder, "float32", kernels), 256, chunk_tokens=57), PROMPT, max_tokens=20, logprobs=0)
    expected = transformers_greedy(model, PROMPT, 20)
    assert tokens_of(events) == expected
    logprobs = model(torch.tensor([[*PROMPT, *expected]])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    assert [e.sampled.logprob for e in events] == pytest.approx(logprobs[range(20), expected].tolist(), abs=2e-4)


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_each_layer_projects_its_kv_cache_from_its_input(variant, kernels):
    hf_model, folder = variant
    model = load(folder, "float32", kernels)
    computed, rebuilt = (PageStore(model.states, 10, torch.device("cpu")) for _ in range(2))
    blocks, inputs = list(range(10)), {}
    model.forward(PROMPT, [Span(blocks, 0, 150)], computed.layers, [], inputs.__setitem__)
    expected_inputs = hf_model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    for layer in range(3):
        torch.testing.assert_close(inputs[layer], expected_inputs[layer][0], atol=1e-3, rtol=1e-3)
        for start, end in ((70, 150), (0, 70)):
            model.project_layer(
                layer, inputs[layer][start:end], model.batch([Span(blocks, start, end)]), rebuilt.layers
            )
    torch.testing.assert_close(rebuilt.layers, computed.layers)


@pytest.mark.parametrize("kernels", vector_sets())
def test_vector_kernels_give_the_same_bits_however_a_prefill_is_chunked(variant, kernels):
    model = Decoder(variant[1], select_kernels("cpu", "bfloat16", kernels))
    outcomes = [
        [event.sampled for event in run(Engine(model, 256, chunk), PROMPT, max_tokens=4, logprobs=5)]
        for chunk in (7, 100, 256)
    ]
    assert outcomes[0] == outcomes[1] == outcomes[2]


@pytest.mark.parametrize("kernels", vector_sets())
def test_all_layers_in_one_call_give_the_bits_of_one_call_each(variant, kernels, use_threads):
    use_threads(2)
    stacked, results = Decoder(variant[1], select_kernels("cpu", "bfloat16", kernels)), []
    unstacked = copy.copy(stacked)
    unstacked._stack = None
    for model, watcher in [(stacked, None), (stacked, lambda *_: None), (unstacked, None)]:
        pages = PageStore(model.states, 4, torch.device("cpu")).layers
        model.forward(PROMPT[:20], [Span([2, 0], 0, 20)], pages, [])
        results.append([model.forward([5, 6], [Span([2, 0], 20, 21), Span([1], 0, 1)], pages, [0, 1], watcher), *pages])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_no_tensor_is_left_on_the_host_when_the_model_is_not(variant):
    """The meta device stands in for a GPU: it computes nothing, but refuses to mix with host tensors."""
    device = torch.device("meta")
    model = Decoder(variant[1], ReferenceKernels(device, torch.bfloat16))
    store = PageStore(model.states, 8, device)
    logits = model.forward(PROMPT[:41], [Span([0, 1, 2], 0, 40), Span([3], 5, 6)], store.layers, [0, 1])
    store.write(Pages(range(3), [0, 1], 20), torch.zeros(store.bytes_of(range(3), 20), dtype=torch.uint8))
    assert (logits.device, logits.shape, logits.dtype) == (device, (2, tiny.VOCAB_SIZE), torch.float32)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_greedy_tokens_on_a_gpu(variant):
    model, folder = variant
    engine = Engine(Decoder(folder, select_kernels("cuda", "float32")), 256, chunk_tokens=57)
    assert tokens_of(run(engine, PROMPT, max_tokens=20)) == transformers_greedy(model, PROMPT, 20)
