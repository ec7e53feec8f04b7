"""Whole models on the Triton kernels, with their steps recorded and their pages moved."""

import pytest
import torch

from kvrelay.bench.gpu.harness import ModelHarness
from kvrelay.engine.engine import Engine
from kvrelay.engine.graphs import CudaRecorder
from kvrelay.engine.progress import LayerProgress
from kvrelay.engine.sampler import Sampler
from kvrelay.engine.step import BlockIds, SamplerSetup, ScheduledSequence
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.job import Sampling
from tests.gpu.conftest import DEVICE, triton_kernels
from tests.support import tiny
from tests.support.engines import finish, load, reference, run, submit, tokens_of


def counting_recorder(replays):
    """Without a GPU, a replay runs the action again. It still reads the step only from the fixed tensors."""
    record = CudaRecorder() if DEVICE.type == "cuda" else lambda action: action

    def recorder(action):
        replay = record(action)
        return lambda: replays.append(replay())

    return recorder


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gpt_neox"])
def test_streams_that_come_and_go_are_replayed_to_the_references_tokens(family, tmp_path):
    folder = tiny.save(tiny.random_model(family, num_hidden_layers=2), tmp_path)
    engine, replays = Engine(Decoder(folder, triton_kernels(torch.float32)), 256, chunk_tokens=32), []
    [paged] = engine.executor.versions.values()
    paged.record(counting_recorder(replays), stream_counts=(1, 4))
    requests = [(tiny.prompt(length, length), count) for length, count in ((14, 6), (3, 4), (2, 3))]
    events = [submit(engine, prompt, max_tokens=count)[1] for prompt, count in requests]
    finish(engine)
    assert list(map(tokens_of, events)) == [reference(folder, prompt, max_tokens=count) for prompt, count in requests]
    assert len(replays) == 5


def test_a_pool_of_hidden_states_runs_but_is_not_recorded(multi_head_folder):
    engine, replays = Engine(Decoder(multi_head_folder, triton_kernels(torch.float32), "hidden"), 64), []
    [paged] = engine.executor.versions.values()
    paged.record(counting_recorder(replays))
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


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"max_tokens": 1},
        {"stop_tokens": frozenset([7])},
        {"logprobs": 0},
        {"logit_bias": {9: 50.0}},
        {"repetition_penalty": 99.0},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 2.0},
        {"temperature": 9.0},
    ],
    ids=str,
)
def test_choosing_on_the_device_changes_no_outcome(sampling):
    setup = SamplerSetup(Sampling(**{"max_tokens": 9} | sampling), answer_start=1, history=(7, 7))
    sequences = [ScheduledSequence(job, 0, 2, (7, 7), BlockIds((0,), (), ()), True, setup) for job in "ab"]
    logits = torch.zeros(2, tiny.VOCAB_SIZE, device=DEVICE)
    logits[:, [7, 20]] = 1.0
    logits[1, 30] = torch.nan
    (fast, fast_nan), (slow, slow_nan) = (Sampler().sample(logits, sequences, on_device) for on_device in (True, False))
    assert fast.tokens and fast.tokens == slow.tokens
    assert fast_nan.error == slow_nan.error and "logit of nan" in fast_nan.error
