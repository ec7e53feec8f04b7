import itertools

import pytest
import torch

from kvrelay.engine.engine import Engine
from kvrelay.worker import core_lending
from kvrelay.worker.core_lending import CoreLender
from kvrelay.worker.resources import ResourceShare
from tests.support import engines, tiny

CORES = [(0, 8), (1, 9), (2,), (5,)]


@pytest.fixture
def pinned(monkeypatch, use_threads):
    """The cores that each change would have pinned the process to."""
    changes = []
    monkeypatch.setattr(core_lending, "pin", lambda cores: changes.append(set(cores)))
    return changes


def lenders(cores, **share):
    board = memoryview(bytearray(16))
    return [CoreLender(board, ResourceShare("cpu", own, 0, 0.0, **share)) for own in cores]


@pytest.mark.parametrize("busy", list(itertools.product([False, True], repeat=3)))
def test_the_busy_workers_use_every_core_and_no_core_twice(pinned, busy):
    workers, used = lenders(CORES), []
    running = [index for index, is_busy in enumerate((True, *busy)) if is_busy]
    for index in set(range(4)) - set(running):
        workers[index].finish_start()
    for index in running:
        pinned.append(set(CORES[index]))
        assert workers[index].adjust() == len(pinned[-1]) / len(CORES[index])
        used += pinned[-1]
    assert sorted(used) == sorted(itertools.chain(*CORES))


def test_under_a_quota_only_the_thread_count_changes(pinned):
    borrower, owner = lenders(CORES[:2], pinned=False)
    owner.finish_start()
    assert (borrower.adjust(), torch.get_num_threads(), pinned) == (2, 4, [])


def test_a_prefill_gives_cores_back_after_a_layer_and_its_tokens_do_not_change(pinned, tiny_folder):
    borrower, owner = lenders([(0,), (1, 2)])
    owner.finish_start()
    engine, prompt, threads = Engine(engines.load(tiny_folder), 256, cores=borrower), tiny.prompt(100, 0), []
    _, events = engines.submit(engine, prompt, max_tokens=4)
    owner_works = owner.busy()

    def after_layer(layer):
        threads.append(torch.get_num_threads())
        if layer == 0:
            owner_works.__enter__()

    with engine.commands() as scheduler:
        step = scheduler.schedule()
        launched = engine.executor.launch(step, after_layer)
        scheduler.update(step, launched.result())
    assert (threads, pinned) == ([3, 1, 1], [{0, 1, 2}, {0}]) and 1 < launched.core_factor < 3
    owner_works.__exit__(None, None, None)
    engines.finish(engine)
    assert pinned[-1] == {0, 1, 2} and engines.tokens_of(events) == engines.reference(tiny_folder, prompt, max_tokens=4)
