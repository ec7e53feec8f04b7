"""Attention to a compacted prefix, in the reference and in each compiled set."""

import math

import torch

from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.interface import AttentionSpec
from tests.support.kernels import CPU, EXACT


def test_the_reference_counts_a_key_with_a_bias_of_log_2_twice():
    torch.manual_seed(0)
    attention, rotary = EXACT.attention(AttentionSpec(4, 2, 8, 0.3, layer=1)), Rotary((1.0, 0.5))
    pages, qkv = torch.randn(3, 2, 2, 16, 8), torch.randn(5, 64)
    # The whole context repeats block 1. Layer 0 has one entry, which layer 1 must not read.
    first_entries = torch.tensor([0, 1, 1, 2, 3], dtype=torch.int32)
    entries, biases = torch.tensor([0, 2, 3], dtype=torch.int32), torch.full((3, 16), math.log(2))
    prefix = CompactedPrefix(32, pages.flatten(0, 1), entries, biases, first_entries)
    whole = attention.attend(qkv, Batch([Span([1, 1, 2], 35, 40)], rotary, CPU), pages)
    compacted = attention.attend(qkv, Batch([Span([2], 3, 8, prefix=prefix)], rotary, CPU), pages)
    torch.testing.assert_close(compacted, whole)
