"""How a worker divides its memory among full-attention layers, windowed layers and recurrent state."""

import psutil
import pytest

from kvrelay.engine.engine import Engine
from kvrelay.errors import SetupError
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.settings import Settings
from kvrelay.worker.pool_sizes import pool_sizes
from tests.support import tiny
from tests.support.engines import load, run
from tests.support.state_kinds import saved

SETTINGS = Settings(model="tiny")


@pytest.mark.parametrize("kind", ["windowed", "windowed alone"])
def test_windows_let_the_same_memory_hold_more_tokens(kind, tmp_path_factory):
    model, spare = load(saved(kind, tmp_path_factory)), 24 << 20
    sizes, layout = pool_sizes(model, SETTINGS, spare), model.pool_layout
    full_bytes, window_bytes = layout.bytes_per_token("kv"), layout.bytes_per_token("window")
    assert sizes.tokens * full_bytes + sizes.window_tokens * window_bytes <= spare // 2
    assert sizes.tokens * (full_bytes + window_bytes) > spare // 2


def test_slots_take_a_quarter_of_the_memory_or_one_for_each_sequence(tmp_path_factory):
    model = load(saved("recurrent", tmp_path_factory))
    slot_bytes = 16 * model.pool_layout.bytes_per_token("snapshot")
    slots = [pool_sizes(model, SETTINGS, count * slot_bytes).snapshot_slots for count in (8, 400, 4000)]
    assert slots == [4, 100, MAX_ADMITTED + 1]
    with pytest.raises(SetupError, match="recurrent state needs at least 5 slots"):
        pool_sizes(model, SETTINGS, 3 * slot_bytes)
    with pytest.raises(SetupError, match="beside the model and 4 slots for recurrent state; lower --pool-tokens"):
        pool_sizes(model, Settings(model="tiny", pool_tokens=1 << 20), 6 * slot_bytes)


def test_slots_beyond_a_limit_take_memory_only_once_they_are_used(tmp_path_factory, monkeypatch):
    model = load(saved("recurrent", tmp_path_factory))
    slot_bytes = 16 * model.pool_layout.bytes_per_token("snapshot")
    monkeypatch.setattr("kvrelay.models.model.TOUCHED_SLOT_BYTES", slot_bytes)
    slots, before = (512 << 20) // slot_bytes, psutil.Process().memory_info().rss
    engine = Engine(model, 256, snapshot_slots=slots)
    assert psutil.Process().memory_info().rss - before < 128 << 20
    assert engine.untouched_slot_bytes == (slots - 1) * slot_bytes
    run(engine, tiny.prompt(20, 0), max_tokens=2)  # It takes a slot and a snapshot.
    assert engine.untouched_slot_bytes == (slots - 2) * slot_bytes
