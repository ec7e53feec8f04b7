"""The interface of a layer's token mixer: attention, or a recurrence that takes its place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay.cache.pages import LayerState
from kvrelay.cache.windows import Window
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import Attention, GatedDelta, Kernels, Linear
from kvrelay.models.options import ModelOptions
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.models.weights import Projection, Weights

LayerCache = Sequence[Tensor]
"""One layer's pages if it has a `state`, and then its slots if it has a `snapshot`."""


@dataclass(frozen=True)
class LayerContext:
    """All that decides the shapes of one layer on one rank."""

    spec: ModelSpec
    options: ModelOptions
    ranks: TensorParallelGroup
    index: int
    prefix: str
    """The names of the layer's tensors start with this."""


class Mixer(ABC):
    """A step calls `write`, then `mix`, and then `out`. A mixer may have pages, recurrent state, or both."""

    out: Linear
    """The output projection, whose results the ranks sum."""
    state: LayerState | None = None
    window: Window | None = None
    """The tokens that the pages must still hold, if not all. The mixer is then given `Batch.windowed`."""
    snapshot: LayerState | None = None
    replayable = True
    """Whether a CUDA graph can capture it, which needs that it calls only kernels."""

    @abstractmethod
    def write(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Project the layer's input, write the pages, and return the projected rows."""

    @abstractmethod
    def mix(self, projected: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Return the input of `out`, and advance recurrent state over the rows that are not drafts.

        A mixer with no `snapshot` may be given only some spans' last rows.
        """

    def restore(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Write the pages as `write` does, and compute nothing else."""
        self.write(hidden, batch, cache)

    def advance(self, projected: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Advance recurrent state over accepted drafts, which `write` projected in the step before."""
        self.mix(projected, batch, cache)

    def parts(self) -> tuple[Attention | GatedDelta, Linear] | None:
        """Return its kernel and its input projection, if those two are all that `write` and `mix` run."""
        return None


class MixerLayout(Protocol):
    """The names of a mixer's tensors, without the layer's prefix."""

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        """Return the projections that a LoRA adapter can change."""

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> Mixer: ...
