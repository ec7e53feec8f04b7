"""The interface between the engine and a model, which both back ends implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from kvrelay.cache.keys import Form
from kvrelay.cache.layout import PoolLayout
from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.cache.windows import Window
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import Kernels
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.serialization import Record
from kvrelay.results import Backend

LayerWatcher = Callable[[int, Tensor], None]
"""A callback that gets a layer's index in `states`, and its input [rows, hidden_size], once its KV cache is written."""
SCORED_AT_ONCE = 128
"""A prompt's logits are computed for this many rows at a time, which bounds their memory."""
TOUCHED_SLOT_BYTES = 2 << 30
"""A CPU worker takes this much of its slots' memory as it starts, and the rest as sequences come to use them."""


class ScoredRows(NamedTuple):
    """The rows of a batch whose logits are wanted for prompt logprobs."""

    counts: Sequence[int]
    """For each span, this many of its first rows are wanted."""
    on_logits: Callable[[int, int, Tensor], None]
    """This gets a span's index, a row of that span, and float32 logits from that row on. It gets the rows in order."""


@dataclass(frozen=True)
class Fingerprint:
    """All that a KV cache depends on besides tokens. Models share KV cache only if their fingerprints are equal."""

    dtype: str
    config: str
    weights: str
    """A hash of every tensor. It also identifies the version of the weights."""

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
    """A model's weights and forward pass. It holds no KV cache: the caller passes `pages` to each call."""

    backend: Backend
    spec: SpecLimits
    kernels: Kernels
    fingerprint: Fingerprint
    folder: Path
    """The folder that the weights were read from."""
    states: Sequence[LayerState]
    """The layout of the KV cache of each layer that has one. It is called `kv` even if it holds other vectors."""
    window: Window | None = None
    windowed: frozenset[int] = frozenset()
    """These indices of `states` are the layers that need only the tokens in `window`."""
    options: ModelOptions = DEFAULT_OPTIONS
    quantization: QuantizationSpec | None = None
    """The quantization of the weights, whether the checkpoint's or the recipe of `--quantization`."""
    active_expert_share: float = 1.0
    """A token is routed to this share of a layer's experts. It is 1 for a dense model."""
    slices: int = 1
    """The number of slices that tensor parallelism splits the KV heads into. `states` describes one slice."""
    hidden_states: Sequence[LayerState] = ()
    """The layout of the inputs of every layer but the first. It is empty if they cannot be projected to KV cache."""
    snapshot_states: Sequence[LayerState] = ()
    """The layout of recurrent state, which has a fixed size and cannot be cut at a token. A snapshot is one block."""
    snapshot_slices: int = 1
    """The number of slices that tensor parallelism splits the heads of `snapshot_states` into."""
    immovable: str | None = None
    """The reason why the model's cache can be neither reused nor transferred, or None if it can."""
    cannot_compact: str | None = "it runs on the general back end"
    """The reason why the model can neither build nor attend to a compacted context, or None if it can."""
    loads_beside_steps: bool = True
    """Whether `with_weights` may run while another thread is in `forward`."""
    runs_stages: bool = False
    """Whether the model can compute a range of its layers, as a stage of a pipelined prefill."""
    replayable: bool = False
    """Whether `capture_graphs` does anything."""

    @abstractmethod
    def with_weights(self, folder: Path) -> Self:
        """Return a copy with `folder`'s weights, which can use the same pages. The folder needs no config."""

    @abstractmethod
    def forward(
        self,
        tokens: Sequence[int] | Tensor,
        spans: Sequence[Span],
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
        scored: ScoredRows | None = None,
    ) -> Tensor:
        """Write the spans' KV cache, and return float32 next-token logits for the spans whose indices are in `predict`.

        `tokens` may be int32 on the device.
        `pages` has a tensor for each of `states`, and then one for each of `snapshot_states`.
        """

    def accept_drafts(self, accepted: Sequence[int], pages: Sequence[Tensor]) -> None:
        """Advance recurrent state over the drafts that were accepted. This must follow a `forward` that had drafts.

        `accepted` has a count for each span of that call that was not a draft.
        """
        return

    def capture_graphs(self, pages: Sequence[Tensor]) -> None:
        """Make later steps on these pages replay CUDA graphs. No sequence may ever be given their last block."""
        return

    def without_ranks(self) -> "Model":
        """Return this rank's shard as a model that calls no other rank. It is good only for measuring a step."""
        return self

    def new_pool(self, blocks: int) -> PageStore:
        kernels = self.kernels
        with kernels.copy_stream():
            return PageStore(
                self.states, blocks, kernels.device, True, kernels.copier, self.slices, kernels.shares_pool
            )

    @property
    def pool_layout(self) -> PoolLayout:
        return PoolLayout(self.states, self.windowed, self.snapshot_states)

    def new_pools(self, blocks: Mapping[Form, int]) -> dict[Form, PageStore]:
        """Return a worker's pools, with these numbers of blocks. `pool_layout` says which layers each holds."""
        kernels, layout, pools = self.kernels, self.pool_layout, {}
        with kernels.copy_stream():
            for form, count in blocks.items():
                slices = self.snapshot_slices if form == "snapshot" else self.slices
                shared = kernels.shares_pool and form != "snapshot"
                states = layout.states_in(form)
                limit = TOUCHED_SLOT_BYTES if form == "snapshot" else None
                pools[form] = PageStore(states, count, kernels.device, True, kernels.copier, slices, shared, limit)
        return pools

    def new_store(self, states: Sequence[LayerState], blocks: int, touch: bool = True) -> PageStore:
        with self.kernels.copy_stream():
            return PageStore(states, blocks, self.kernels.device, touch, self.kernels.copier)
