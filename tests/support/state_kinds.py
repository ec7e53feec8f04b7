"""One tiny tuned model for each kind of state that a prefix needs at its end, and clusters with little room for it."""

import functools
from unittest import mock

from kvrelay.engine.engine import Engine
from tests.support import clusters, families, tiny
from tests.support.engines import transformers_greedy
from tests.support.retention import random_brumby

WINDOW = 64
CHUNK = 32
SLIDING = {"sliding_window": WINDOW, "num_key_value_heads": 4}
KINDS = {
    "windowed": lambda: tiny.random_model("qwen2", use_sliding_window=True, max_window_layers=1, **SLIDING),
    "recurrent": lambda: families.peer("qwen3_next"),
    "windowed alone": lambda: tiny.random_model("mistral", **SLIDING),
    "folded": lambda: random_brumby(head_dim=14, num_attention_heads=6, hidden_size=72, switch_over_seq_len=32),
}
"""The windowed models have multi-head attention, so their hidden states are smaller than their KV cache."""
WINDOWED = ["windowed", "windowed alone"]
SMALL_POOLS = {"chunk_tokens": CHUNK, "window_tokens": 1, "snapshot_slots": 6}
"""An engine with these options has the smallest window pool that admits any prompt."""


@functools.cache
def _peer(kind):
    return KINDS[kind]()


def saved(kind, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "kinds" / kind
    return folder if folder.exists() else tiny.save(_peer(kind), folder)


@functools.cache
def _expected(kind, prompt, count):
    return transformers_greedy(_peer(kind), list(prompt), count)


def expected(kind, prompt, count):
    return _expected(kind, tuple(prompt), count)


def small_pools():
    """Return a context in which a local cluster starts its workers with `SMALL_POOLS`."""
    return mock.patch.object(clusters, "Engine", functools.partial(Engine, **SMALL_POOLS))
