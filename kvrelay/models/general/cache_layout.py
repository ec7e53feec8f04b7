"""Discovers the layout of a transformers cache object, so that it can be stored in pages and rebuilt from them.

Cache classes differ by family and by release, so none is hard-coded. Instead, two prompts of different lengths are run
and their caches are compared. Whatever differs must be a tensor with a row per token (KV cache), a token counter, or a
tensor of fixed size (recurrent state).
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from kvrelay.models.general.transformers_model import TransformersModel

CachePath = tuple[Any, ...]
"""The keys, indices and attribute names that lead from a cache object to one of its leaves."""

SHORT_PROBE, LONG_PROBE = 9, 14
NO_WINDOW = 2**30


class ImmovableError(Exception):
    """The cache cannot be stored in pages. The message says which part of it is not understood."""


@dataclass(frozen=True)
class PerTokenTensor:
    path: CachePath
    axis: int
    row_shape: tuple[int, ...]


class CacheLayout:
    def __init__(self, model: TransformersModel, vocab_size: int) -> None:
        self._config = model.config
        self._is_standard = type(model.run([1])[1]) is DynamicCache
        short = model.run(probe_tokens(SHORT_PROBE, vocab_size), cache=self.empty())[1]
        self._template = model.run(probe_tokens(LONG_PROBE, vocab_size), cache=self.empty())[1]
        if self._template is None:
            raise ImmovableError("transformers returns no cache for it")
        self._leaves = dict(_leaves(self._template))
        self.per_token: list[PerTokenTensor] = []
        self._fixed: list[CachePath] = []
        self._token_counters: list[CachePath] = []
        earlier = dict(_leaves(short))
        if earlier.keys() != self._leaves.keys():
            raise ImmovableError("the parts of its cache change with the tokens")
        seen = set()
        for path, leaf in self._leaves.items():
            if path[-1] == "sliding_window" and isinstance(leaf, int) and leaf != NO_WINDOW:
                raise ImmovableError("its cache drops tokens in a way of its own")
            if not (isinstance(leaf, Tensor) and id(leaf) in seen):
                seen.add(id(leaf))
                self._classify(path, earlier[path], leaf)
        dtypes = {self._leaves[part.path].dtype for part in self.per_token}
        if len(dtypes) > 1 or not all(dtype.is_floating_point for dtype in dtypes):
            raise ImmovableError("its cache keeps values of several types for each token")
        self.row_dtype: torch.dtype | None = next(iter(dtypes), None)
        self.fixed_bytes = sum(self._leaves[path].nbytes for path in self._fixed)

    def empty(self) -> Any:
        """Return the cache for a new sequence, or None if the model must create its own.

        Sliding-window layers keep every token, as the block pool does, and only the mask limits their attention.
        """
        if not self._is_standard:
            return None
        cache = DynamicCache(config=self._config)
        for layer in cache.layers:
            if hasattr(layer, "sliding_window"):
                layer.sliding_window = NO_WINDOW
        return cache

    def assemble(self, tokens: int, rows: Sequence[Tensor], fixed: Tensor | None) -> Any:
        """Build a cache object from each per-token tensor as [tokens, width], and the fixed-size state as bytes."""
        replacements: dict[int, Any] = {
            id(leaf): leaf for leaf in self._leaves.values() if isinstance(leaf, PreTrainedConfig)
        }
        for part, flat in zip(self.per_token, rows, strict=True):
            shaped = flat.view(tokens, *part.row_shape).movedim(0, part.axis).contiguous()
            replacements[id(self._leaves[part.path])] = shaped
        if fixed is not None:
            replacements |= zip((id(self._leaves[path]) for path in self._fixed), self.fixed_parts(fixed), strict=True)
        cache = copy.deepcopy(self._template, replacements)
        for *parents, last in self._token_counters:
            holder = _children(_at(cache, parents))
            holder[last] = holder[last] - LONG_PROBE + tokens
        return cache

    def fixed_parts(self, fixed: Tensor) -> list[Tensor]:
        """Return copies of the fixed-size tensors, decoded from the bytes that `fixed` returned."""
        originals = [self._leaves[path] for path in self._fixed]
        chunks = fixed[: self.fixed_bytes].split([original.nbytes for original in originals])
        return [
            chunk.to(original.device, copy=True).view(original.dtype).view(original.shape)
            for original, chunk in zip(originals, chunks, strict=True)
        ]

    def new_rows(self, cache: Any, start: int, end: int) -> Iterator[Tensor]:
        """Yield rows `start` to `end` of each per-token tensor, as [end - start, width]."""
        for part in self.per_token:
            whole = _at(cache, part.path).movedim(part.axis, 0)
            if whole.shape != (end, *part.row_shape):
                raise ImmovableError(f"{_name(part.path)} has {len(whole)} rows after {end} tokens")
            yield whole[start:].reshape(end - start, math.prod(part.row_shape))

    def fixed(self, cache: Any, device: torch.device) -> Tensor:
        """Return the cache's fixed-size tensors, concatenated as bytes."""
        tensors = [_at(cache, path).to(self._leaves[path].dtype) for path in self._fixed]
        if sum(tensor.nbytes for tensor in tensors) != self.fixed_bytes:
            raise ImmovableError("a part of its cache that seemed fixed has changed its size")
        return torch.cat([tensor.contiguous().view(-1).view(torch.uint8).to(device) for tensor in tensors])

    def _classify(self, path: CachePath, earlier: Any, later: Any) -> None:
        if isinstance(later, Tensor) and isinstance(earlier, Tensor) and earlier.ndim == later.ndim:
            changed = [axis for axis in range(later.ndim) if earlier.shape[axis] != later.shape[axis]]
            if not changed:
                if later.numel() == 1 and (earlier.item(), later.item()) == (SHORT_PROBE, LONG_PROBE):
                    self._token_counters.append(path)
                elif not torch.equal(earlier, later):
                    self._fixed.append(path)
                return
            axis = changed[0]
            if len(changed) == 1 and (earlier.shape[axis], later.shape[axis]) == (SHORT_PROBE, LONG_PROBE):
                self.per_token.append(PerTokenTensor(path, axis, (*later.shape[:axis], *later.shape[axis + 1 :])))
                return
        elif not (isinstance(later, Tensor) or isinstance(earlier, Tensor)):
            if (earlier, later) == (SHORT_PROBE, LONG_PROBE):
                self._token_counters.append(path)
                return
            if earlier == later:
                return
        raise ImmovableError(f"{_name(path)} neither keeps its size nor grows by a row a token")


def probe_tokens(length: int, vocab_size: int) -> list[int]:
    """Return arbitrary tokens, which differ for each length."""
    return [(7919 * (length + index)) % vocab_size for index in range(length)]


def _children(value: Any) -> Any:
    """Return an indexable view of a container's items or an object's attributes, or None for a leaf."""
    if isinstance(value, dict | list | tuple):
        return value
    opaque = isinstance(value, Tensor | PreTrainedConfig | torch.nn.Module) or callable(value)
    return None if opaque else getattr(value, "__dict__", None)


def _leaves(value: Any, path: CachePath = ()) -> Iterator[tuple[CachePath, Any]]:
    if (children := _children(value)) is None:
        yield path, value
        return
    for key, child in children.items() if isinstance(children, dict) else enumerate(children):
        yield from _leaves(child, (*path, key))


def _at(cache: Any, path: Sequence[Any]) -> Any:
    for key in path:
        cache = _children(cache)[key]
    return cache


def _name(path: CachePath) -> str:
    return ".".join(map(str, ("cache", *path)))
