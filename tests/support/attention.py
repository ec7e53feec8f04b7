"""Random attention layers with sinks and gates, for every kernel set's tests."""

import torch

from kvrelay.kernels.interface import AttentionSpec


def random_attention(heads, kv_heads, head_dim, **fields):
    """Return a gated layer with sinks, unless `fields` say otherwise."""
    fields = {"sinks": 2 * torch.randn(heads) + 1, "gated": True} | fields
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, **fields)
