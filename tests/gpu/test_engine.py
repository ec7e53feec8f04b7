"""Whole models on the Triton kernels, with their steps recorded and their pages moved."""

import pytest
import torch

from kvrelay.bench.gpu.harness import ModelHarness
from kvrelay.engine.engine import Engine
from kvrelay.engine.progress import LayerProgress
from kvrelay.models.decoder import Decoder
from kvrelay.models.graphs import GraphSizes
from kvrelay.models.options import ModelOptions
from tests.gpu.conftest import triton_kernels
from tests.support import families, tiny
from tests.support.engines import finish, load, reference, run, submit, tokens_of


def replaying_engine(folder, form="kv", pool_tokens=256, **options):
    """Return an engine that has captured its graphs, and a list that grows with each replay."""
    kernels, replays = triton_kernels(torch.float32), []
    record = kernels.new_recorder()

    def recorder(action):
        replay = record(action)
        return lambda: replays.append(replay())

    kernels.new_recorder = lambda: recorder
    model = Decoder(folder, kernels, ModelOptions(form))
    model.graph_sizes = GraphSizes(decode=(1, 4), mixed=(24,))
    engine = Engine(model, pool_tokens, **options)
    if engine.cache.hidden:
        engine.cache.hidden.smaller_than_kv = False  # A step that keeps hidden states replays no graph.
    model.capture_graphs(engine.executor.pages)
    return engine, replays


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gpt_neox"])
def test_streams_that_come_and_go_are_replayed_to_the_references_tokens(family, tmp_path):
    folder = tiny.save(tiny.random_model(family, num_hidden_layers=2), tmp_path)
    engine, replays = replaying_engine(folder, chunk_tokens=32, overlap=True)
    requests = [(tiny.prompt(length, length), count) for length, count in ((15, 4), (3, 3), (2, 2))]
    events = [submit(engine, prompt, max_tokens=count)[1] for prompt, count in requests]
    finish(engine)
    assert list(map(tokens_of, events)) == [reference(folder, prompt, max_tokens=count) for prompt, count in requests]
    assert len(replays) == 4


@pytest.mark.slow
def test_graphs_read_windowed_layers_from_their_own_pool(tmp_path):
    """The stream leaves its first block behind the window, and both graphs have rows of padding."""
    family, changes = families.TUNED["gemma3_text"]
    changes = changes | {"num_hidden_layers": 2, "layer_types": changes["layer_types"][:2], "sliding_window": 3}
    folder = tiny.save(tiny.random_model(family, **changes), tmp_path)
    engine, replays = replaying_engine(folder, pool_tokens=1024, chunk_tokens=32, overlap=True, window_tokens=1)
    assert engine.storage.window_blocks < engine.storage.blocks
    prompts = [tiny.prompt(18, 0), tiny.prompt(2, 1)]
    events = [submit(engine, prompt, max_tokens=3)[1] for prompt in prompts]
    finish(engine)
    assert list(map(tokens_of, events)) == [reference(folder, prompt, max_tokens=3) for prompt in prompts]
    assert len(replays) == 3


def test_a_pool_of_hidden_states_runs_but_is_not_recorded(multi_head_folder):
    engine, replays = replaying_engine(multi_head_folder, "hidden")
    assert tokens_of(run(engine, [1, 2, 3], max_tokens=3)) == reference(multi_head_folder, [1, 2, 3], max_tokens=3)
    assert not replays


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kv", "hidden", "recompute"])
def test_each_restore_gives_the_references_logits(multi_head_folder, method):
    harness = ModelHarness(Decoder(multi_head_folder, triton_kernels(torch.float32)), 2, 22, 16)
    harness.prepare_restore(21)
    assert bool(harness.restore(method)) == (method != "recompute")
    exact = ModelHarness(load(multi_head_folder, kernels="reference"), 1, 22, 22)
    exact.tokens = harness.tokens
    torch.testing.assert_close(harness.decode({1: 21})[0].cpu(), exact.prefill(0, 22), atol=1e-4, rtol=1e-4)


def test_a_layer_is_announced_only_once_the_device_has_written_it(monkeypatch):
    happened = []

    class Event:
        def record(self):
            self.layer = sum(what == "queued" for what, _ in happened)
            happened.append(("queued", self.layer))

        def synchronize(self):
            happened.append(("written", self.layer))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    progress = LayerProgress(torch.device("cuda"), lambda layer: happened.append(("announced", layer)))
    for layer in range(5):
        progress.queued(layer)
    progress.catch_up()
    at = happened.index
    assert all(at(("written", layer)) < at(("announced", layer)) for layer in range(5))
    assert at(("queued", 2)) < at(("written", 0)) < at(("queued", 3))
