from kvrelay.cache.windows import FoldedWindow, SlidingWindow
from kvrelay.routing.costs import NO_COMPRESSION, StateSizes


def sizes(**kinds):
    return StateSizes(100, 0, 2, NO_COMPRESSION, **kinds)


def test_hidden_states_that_save_little_get_no_pool():
    gemma_3_12b = StateSizes(48 * 4096 * 2, 47 * 3840 * 2, 2, NO_COMPRESSION)
    gpt2 = StateSizes(12 * 1536 * 2, 11 * 768 * 2, 2, NO_COMPRESSION)
    assert (gemma_3_12b.hidden_is_smaller, gpt2.hidden_is_smaller) == (False, True)


def test_full_layers_are_counted_by_the_token():
    assert sizes().state_bytes(32, 1000) == 96_800


def test_windowed_layers_count_only_the_blocks_that_reach_into_the_window():
    mixed = sizes(windowed=80, window=SlidingWindow(128))
    assert mixed.state_bytes(0, 100) == 100 * 100
    assert mixed.state_bytes(0, 1024) == 20 * 1024 + 80 * 128
    assert mixed.state_bytes(0, 1030) == 20 * 1030 + 80 * 134
    assert mixed.state_bytes(992, 1024) == 100 * 32


def test_a_snapshot_counts_once_and_only_if_something_is_missing():
    hybrid = sizes(snapshot=5000)
    assert hybrid.state_bytes(64, 80) == 1600 + 5000
    assert hybrid.state_bytes(80, 80) == 0


def test_retention_sends_keys_and_values_until_its_first_fold():
    retention = sizes(snapshot=50_000, windowed=100, window=FoldedWindow(first_fold=512, interval=64))
    assert retention.state_bytes(0, 511) == 51_100
    assert retention.state_bytes(0, 512) == retention.state_bytes(0, 6400) == 50_000
    assert retention.state_bytes(0, 6410) == 51_000
