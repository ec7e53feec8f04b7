"""Memory that a GPU's copy stream and its steps both use."""

import weakref

import torch

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.engine import Engine
from kvrelay.engine.step import BlockIds, Projection, ScheduledSequence, Step, step_work
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.models.decoder import Decoder


def test_received_hidden_states_stay_allocated_until_the_step_that_reads_them_has_ended(multi_head_folder):
    model = Decoder(multi_head_folder, ReferenceKernels(torch.device("cpu"), torch.float32))
    engine, received = Engine(model, 4 * B), model.new_store(model.hidden_states, 1)
    engine.storage.received_hidden["job"], alive = {0: received}, weakref.ref(received)
    del received
    part = ScheduledSequence("job", 0, 0, (), BlockIds((0,), (), ()), projections=(Projection(0, 2, (1, 2)),))
    launched = engine.executor.launch(Step(model.fingerprint.weights, (part,), step_work([part]), ()))
    assert launched.error is None and alive()
    del launched
    assert not alive()
