"""What an engine asks of a model, whichever back end runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from torch import Tensor

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import Kernels
from kvrelay.models.serialization import Record
from kvrelay.results import Backend

LayerWatcher = Callable[[int, Tensor], None]
"""Called with a layer's index and its input [rows, hidden_size], once the layer's pages are written."""


@dataclass(frozen=True)
class Fingerprint:
    """Everything that state depends on besides tokens. Models may share state only if all of it is equal."""

    dtype: str
    config: str
    weights: str
    """A hash of every tensor, which is also what names a version of them."""

    @property
    def cache_name(self) -> str:
        """The text that starts every chain of block keys. contexts.sqlite stores it too."""
        return str(Record("Fingerprint", dtype=self.dtype, config=self.config, weights=self.weights))


class SpecLimits(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...


class Model(ABC):
    """It holds no state of any sequence: `pages` come with each call."""

    backend: Backend
    spec: SpecLimits
    kernels: Kernels
    fingerprint: Fingerprint
    folder: Path
    """Where its weights were read."""
    states: Sequence[LayerState]
    """What the pool keeps for each token. Outside this package that is called `kv`, whatever its form."""
    slices: int = 1
    """`states` are one of so many slices of the heads, where other ranks have the rest."""
    hidden_states: Sequence[LayerState] = ()
    """The inputs of every layer but the first, if `states` can be rebuilt from them."""
    snapshot_states: Sequence[LayerState] = ()
    """State that does not grow with the tokens, and cannot be cut at one. One block of these holds a sequence's."""
    immovable: str | None = None
    """Why its state can be neither shared nor sent."""
    loads_beside_steps: bool = True
    """Whether `with_weights` may run while another thread is in `forward`."""

    @abstractmethod
    def with_weights(self, folder: Path) -> Self:
        """A twin with that folder's tensors, which can use the same pages. The folder needs no config."""

    @abstractmethod
    def forward(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
    ) -> Tensor:
        """Write the spans' state, and give float32 logits for what follows each span listed in `predict`.

        `pages` has a tensor for each of `states`, and then for each of `snapshot_states`.
        """

    def new_pool(self, blocks: int) -> PageStore:
        return self.new_store(self.states, blocks, slices=self.slices)

    def new_store(self, states: Sequence[LayerState], blocks: int, touch: bool = True, slices: int = 1) -> PageStore:
        with self.kernels.copy_stream():
            return PageStore(states, blocks, self.kernels.device, touch, self.kernels.copier, slices)
