"""A compacted prefix, as the attention kernels read it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class CompactedPrefix:
    """Keys and values that stand for a sequence's first `tokens` positions. Every query attends to all of them.

    Each KV head of each layer has its own number of keys, and each key has a bias that is added to its scaled score.
    The keys lie end to end, so two heads may share a page. An *entry* is one page of one head's keys.
    The prefix never changes, and the sequences that share it hold the same object. Its tensors are on their device.
    """

    tokens: int
    pool: Tensor
    """[page, key or value, slot, head_dim]: every page of the pool, of all layers. The keys have had RoPE applied."""
    pages: Tensor
    """int32 [entries]: each entry's index in `pool`."""
    biases: Tensor
    """float32 [entries, slot]. A slot that holds no key of the entry's head has -inf, and a finite key and value."""
    first_entries: Tensor
    """int32 [layers * kv_heads + 1]. KV head `h` of layer `l` has the entries from the one at `l * kv_heads + h` up to
    the next one. A head may have none.
    """

    def check_layer(self, layer: int, kv_heads: int) -> None:
        """Raise ValueError if reading this layer's heads would go past the end of `first_entries`."""
        if (layer + 1) * kv_heads > (heads := self.first_entries.shape[0] - 1):
            raise ValueError(
                f"a compacted prefix with {heads} KV heads in all has no layer {layer} of {kv_heads} heads"
            )
