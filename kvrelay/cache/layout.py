"""Which of a worker's pools holds each layer of a model's state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import LayerState, PageStore


@dataclass(frozen=True)
class PoolLayout:
    """The fields are those of `Model`. A layer's index is its index in `states`."""

    states: Sequence[LayerState]
    windowed: frozenset[int]
    snapshot_states: Sequence[LayerState]

    @cached_property
    def places(self) -> list[tuple[Form, int]]:
        """For each layer, this has its pool and its index among that pool's layers."""
        forms: list[Form] = ["window" if layer in self.windowed else "kv" for layer in range(len(self.states))]
        return [(form, forms[:layer].count(form)) for layer, form in enumerate(forms)]

    def states_in(self, form: Form) -> Sequence[LayerState]:
        if form == "snapshot":
            return self.snapshot_states
        states = [state for state, place in zip(self.states, self.places, strict=True) if place[0] == form]
        if form == "kv" and not states:
            # Prefix caching and admission count this pool's blocks, so it has a layer even if that holds nothing.
            return [replace(self.states[0], width=0)]
        return states

    def bytes_per_token(self, form: Form) -> int:
        return sum(state.bytes_per_token for state in self.states_in(form))

    def layers_before(self, form: Form, end_layer: int) -> int:
        """Return how many of the model's first `end_layer` layers are in a pool."""
        return sum(place[0] == form for place in self.places[:end_layer])

    def pages(self, pools: Mapping[Form, PageStore]) -> list[Tensor]:
        """Return the pools' layers in the order in which `Model.forward` takes them."""
        return [pools[form].layers[index] for form, index in self.places] + pools["snapshot"].layers
