"""Finds out what a model's cache object holds, so that it can be taken apart into pages and put together again.

Cache classes differ by family and by release, so none is known here. Two prompts of different lengths are run, and
whatever differs between their caches is state: a row for each token, a count of the tokens, or of a fixed size.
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

Place = tuple[Any, ...]
"""The keys, indices and attribute names that lead from a cache to something in it."""

SHORT, LONG = 9, 14
NO_WINDOW = 2**30


class ImmovableError(Exception):
    """Its message says what about the state is not understood."""


@dataclass(frozen=True)
class Growing:
    place: Place
    axis: int
    row_shape: tuple[int, ...]


class CacheLayout:
    def __init__(self, network: TransformersModel, vocab_size: int) -> None:
        self._config = network.config
        self._is_standard = type(network.run([1])[1]) is DynamicCache
        short, self._template = (network.run(probe(n, vocab_size), cache=self.empty())[1] for n in (SHORT, LONG))
        if self._template is None:
            raise ImmovableError("transformers returns no cache for it")
        self._leaves = dict(_leaves(self._template))
        self.growing: list[Growing] = []
        self._fixed: list[Place] = []
        self._counts: list[Place] = []
        if (earlier := dict(_leaves(short))).keys() != self._leaves.keys():
            raise ImmovableError("the parts of its cache change with the tokens")
        seen = set()
        for place, leaf in self._leaves.items():
            if place[-1] == "sliding_window" and isinstance(leaf, int) and leaf != NO_WINDOW:
                raise ImmovableError("its cache drops tokens in a way of its own")
            if not (isinstance(leaf, Tensor) and id(leaf) in seen):
                seen.add(id(leaf))
                self._classify(place, earlier[place], leaf)
        dtypes = {self._leaves[part.place].dtype for part in self.growing}
        if len(dtypes) > 1 or not all(dtype.is_floating_point for dtype in dtypes):
            raise ImmovableError("its cache keeps values of several types for each token")
        self.row_dtype: torch.dtype | None = next(iter(dtypes), None)
        self.fixed_bytes = sum(self._leaves[place].nbytes for place in self._fixed)

    def empty(self) -> Any:
        """A cache for a sequence's start, or None for the model to make its own.

        Its sliding layers keep every token, as the pool does. The mask is what then limits attention.
        """
        if not self._is_standard:
            return None
        cache = DynamicCache(config=self._config)
        for layer in cache.layers:
            if hasattr(layer, "sliding_window"):
                layer.sliding_window = NO_WINDOW
        return cache

    def assemble(self, tokens: int, rows: Sequence[Tensor], fixed: Tensor | None) -> Any:
        """From each growing part as [tokens, width], and the fixed parts as bytes."""
        stand_ins: dict[int, Any] = {
            id(leaf): leaf for leaf in self._leaves.values() if isinstance(leaf, PreTrainedConfig)
        }
        for part, flat in zip(self.growing, rows, strict=True):
            shaped = flat.view(tokens, *part.row_shape).movedim(0, part.axis).contiguous()
            stand_ins[id(self._leaves[part.place])] = shaped
        if fixed is not None:
            stand_ins |= zip((id(self._leaves[place]) for place in self._fixed), self.fixed_parts(fixed), strict=True)
        cache = copy.deepcopy(self._template, stand_ins)
        for *way, last in self._counts:
            holder = _members(_at(cache, way))
            holder[last] = holder[last] - LONG + tokens
        return cache

    def fixed_parts(self, fixed: Tensor) -> list[Tensor]:
        """Copies, from the bytes that `fixed` gave."""
        originals = [self._leaves[place] for place in self._fixed]
        pieces = fixed[: self.fixed_bytes].split([original.nbytes for original in originals])
        return [
            piece.to(original.device, copy=True).view(original.dtype).view(original.shape)
            for original, piece in zip(originals, pieces, strict=True)
        ]

    def new_rows(self, cache: Any, start: int, end: int) -> Iterator[Tensor]:
        """Each growing part's, as [end - start, width]."""
        for part in self.growing:
            whole = _at(cache, part.place).movedim(part.axis, 0)
            if whole.shape != (end, *part.row_shape):
                raise ImmovableError(f"{_name(part.place)} has {len(whole)} rows after {end} tokens")
            yield whole[start:].reshape(end - start, math.prod(part.row_shape))

    def fixed(self, cache: Any, device: torch.device) -> Tensor:
        tensors = [_at(cache, place).to(self._leaves[place].dtype) for place in self._fixed]
        if sum(tensor.nbytes for tensor in tensors) != self.fixed_bytes:
            raise ImmovableError("a part of its cache that seemed fixed has changed its size")
        return torch.cat([tensor.contiguous().view(-1).view(torch.uint8).to(device) for tensor in tensors])

    def _classify(self, place: Place, earlier: Any, later: Any) -> None:
        if isinstance(later, Tensor) and isinstance(earlier, Tensor) and earlier.ndim == later.ndim:
            changed = [axis for axis in range(later.ndim) if earlier.shape[axis] != later.shape[axis]]
            if not changed:
                if later.numel() == 1 and (earlier.item(), later.item()) == (SHORT, LONG):
                    self._counts.append(place)
                elif not torch.equal(earlier, later):
                    self._fixed.append(place)
                return
            axis = changed[0]
            if len(changed) == 1 and (earlier.shape[axis], later.shape[axis]) == (SHORT, LONG):
                self.growing.append(Growing(place, axis, (*later.shape[:axis], *later.shape[axis + 1 :])))
                return
        elif not (isinstance(later, Tensor) or isinstance(earlier, Tensor)):
            if (earlier, later) == (SHORT, LONG):
                self._counts.append(place)
            if earlier == later or (earlier, later) == (SHORT, LONG):
                return
        raise ImmovableError(f"{_name(place)} neither keeps its size nor grows by a row a token")


def probe(length: int, vocab_size: int) -> list[int]:
    """Tokens that differ from those of any other length."""
    return [(7919 * (length + index)) % vocab_size for index in range(length)]


def _members(value: Any) -> Any:
    """Something to index for a container's or an object's members, or None for anything else."""
    if isinstance(value, dict | list | tuple):
        return value
    opaque = isinstance(value, Tensor | PreTrainedConfig | torch.nn.Module) or callable(value)
    return None if opaque else getattr(value, "__dict__", None)


def _leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if (members := _members(value)) is None:
        yield place, value
        return
    for key, member in members.items() if isinstance(members, dict) else enumerate(members):
        yield from _leaves(member, (*place, key))


def _at(cache: Any, place: Sequence[Any]) -> Any:
    for key in place:
        cache = _members(cache)[key]
    return cache


def _name(place: Place) -> str:
    return ".".join(map(str, ("cache", *place)))
