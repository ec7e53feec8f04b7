"""Tests of the tables that `kvrelay bench` prints."""

from kvrelay.bench.tables import print_transfers
from kvrelay.results import TransferResult


def test_sizes_that_round_up_to_one_block_share_a_row(capsys):
    same = {"source": "a", "target": "b", "transport": "tcp", "seconds": 1, "bytes_per_s": 1, "memcpy_bytes_per_s": 1}
    sizes = [("contiguous", 1024), ("paged", 8192), ("contiguous", 4096), ("paged", 8192)]
    print_transfers([TransferResult(layout=layout, bytes=size, **same) for layout, size in sizes])
    printed = capsys.readouterr().out
    assert (printed.count("contiguous"), printed.count("paged")) == (2, 1)
