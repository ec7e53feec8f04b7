"""Random layers of attention with sinks and gates, of MLA and of the gated delta rule, for every kernel set's tests."""

from dataclasses import replace

import torch

from kvrelay.kernels.interface import AttentionSpec, GatedDeltaSpec, LatentAttentionSpec
from tests.support.kernels import moved, random_norm, widened

BLOCK_TOKENS = 16


def random_attention(heads, kv_heads, head_dim, **fields):
    """Return a gated layer with sinks, unless `fields` say otherwise."""
    fields = {"sinks": 2 * torch.randn(heads) + 1, "gated": True} | fields
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, **fields)


def random_qkv(spec, rows, dtype):
    query_heads = 2 * spec.heads if spec.gated else spec.heads
    return torch.randn(rows, (query_heads + 2 * spec.kv_heads) * spec.head_dim).to(dtype)


def scratch_behind_window(blocks, start, window, scratch):
    """Return the block table with `scratch` for each block that is wholly behind the window of position `start`."""
    freed = max(0, start + 1 - window) // BLOCK_TOKENS
    return [scratch] * freed + list(blocks[freed:])


def random_latent(heads, nope_dim, rope_dim, latent_dim, value_dim, dtype, fp8_cache=False):
    head_dim = nope_dim + rope_dim
    return LatentAttentionSpec(
        attention=AttentionSpec(heads, 1, head_dim, head_dim**-0.5, fp8_cache=fp8_cache),
        rope_dim=rope_dim,
        latent_norm=random_norm(latent_dim, dtype, centered=False),
        keys=(torch.randn(heads, nope_dim, latent_dim) / latent_dim**0.5).to(dtype),
        values=(torch.randn(heads, value_dim, latent_dim) / latent_dim**0.5).to(dtype),
    )


def widened_latent(spec):
    return replace(spec, **{name: widened(field) for name, field in vars(spec).items()})


def random_latent_qkv(spec, rows, dtype):
    queries = spec.attention.heads * spec.attention.head_dim
    return torch.randn(rows, queries + spec.latent_dim + spec.rope_dim).to(dtype)


def random_delta(key_heads, value_heads, key_dim, value_dim, taps=4):
    """The heads' decay rates range from a long memory to almost none."""
    return GatedDeltaSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=torch.randn(2 * key_heads * key_dim + value_heads * value_dim, taps) / taps**0.5,
        decay_rate=torch.logspace(-2, 0.5, value_heads),
        step_bias=torch.randn(value_heads),
        norm=random_norm(value_dim, torch.float32, centered=False),
    )


def random_projected(spec, rows, dtype):
    return torch.randn(rows, len(spec.convolution) + spec.value_heads * (spec.value_dim + 2)).to(dtype)


def random_slots(spec, count):
    """Return slots in the shape of a store's pages, so a head's state is followed by padding."""
    return torch.randn(count, spec.key_heads, 1, BLOCK_TOKENS, -(-spec.state_size // BLOCK_TOKENS))


def on_device(spec, device):
    """Move a spec of MLA or of the gated delta rule."""
    return replace(spec, **{name: moved(field, device) for name, field in vars(spec).items()})
