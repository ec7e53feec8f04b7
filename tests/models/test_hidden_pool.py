import pytest
import torch

from kvrelay.cache.pages import PageStore
from kvrelay.engine.engine import Engine
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import Span
from tests.support import tiny
from tests.support.clusters import SPLIT, local_cluster, tokens
from tests.support.engines import KERNEL_SETS, finish, load, reference, submit, tokens_of

MODELS = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {"num_key_value_heads": 4},
    "qwen2": {"num_key_value_heads": 4},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 32},
    "mistral": {"num_key_value_heads": 4, "sliding_window": 24},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return tiny.save(tiny.random_model(request.param, **MODELS[request.param]), tmp_path_factory.mktemp(request.param))


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("kernels", [KERNEL_SETS[0], "reference"])
def test_a_batch_gives_the_references_tokens_in_half_the_bytes(folder, kernels):
    engine = Engine(load(folder, "float32", kernels, "hidden"), 1024, chunk_tokens=32)
    prompts = [tiny.prompt(length, length) for length in (1, 3, 16, 35, 90)]
    events = [submit(engine, prompt, max_tokens=20)[1] for prompt in prompts]
    finish(engine)
    assert list(map(tokens_of, events)) == [reference(folder, prompt, max_tokens=20) for prompt in prompts]
    assert 2 * engine.storage.kv_bytes == Engine(load(folder), 16).storage.kv_bytes
    assert engine.storage.hidden.bytes_per_token == 0


def test_an_fp8_pool_takes_a_quarter_of_the_bytes_and_keeps_the_logits_close(folder):
    prompt, logits, sizes = tiny.prompt(48, 0), [], []
    for form in ("kv", "hidden-fp8"):
        model = load(folder, "bfloat16", "auto", form)
        store = PageStore(model.states, 3, torch.device("cpu"))
        model.forward(prompt[:-1], [Span(range(3), 0, 47)], store.layers, [])
        logits.append(model.forward(prompt[-1:], [Span(range(3), 47, 48)], store.layers, [0])[0])
        sizes.append(store.bytes_per_token)
    assert sizes[0] == 4 * sizes[1] and torch.cosine_similarity(*logits, dim=0) > 0.97


def test_a_hidden_pool_is_refused_with_the_numbers_where_it_saves_nothing(tiny_folder):
    with pytest.raises(SetupError, match="takes 768 bytes a token, and the KV cache takes 768"):
        load(tiny_folder, "float32", "auto", "hidden")


def test_each_form_has_a_cache_of_its_own(multi_head_folder):
    assert (
        len({load(multi_head_folder, "float32", "auto", form).fingerprint for form in ("kv", "hidden", "hidden-fp8")})
        == 3
    )


@pytest.mark.parametrize("form", ["hidden", "hidden-fp8"])
async def test_a_hidden_pool_is_handed_off_unchanged(multi_head_folder, form):
    async with local_cluster(multi_head_folder, pool_form=form, link_limit=1e6) as cluster:
        for seed, options in enumerate(
            [{}, {"restore": "auto"}, {"restore": "hidden"}, {"codec": "int8"} if form != "hidden" else {}]
        ):
            prompt = tiny.prompt(70, seed)
            split = await tokens(cluster.client, prompt, max_tokens=8, **SPLIT | options)
            alone = Engine(load(multi_head_folder, "float32", "auto", form), 128)
            events = submit(alone, prompt, max_tokens=8)[1]
            finish(alone)
            assert split == tokens_of(events)
