"""What a family of the tuned back end defines: how to read its config, and which layers it is composed from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mixer import LayerContext
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.vocabulary import VocabularyLayout
from kvrelay.models.options import ModelOptions
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup

MULTIMODAL_PREFIXES = (
    "model.language_model.language_model.language_model.",  # Some 5.x releases saved Qwen3.5 so by mistake.
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.",
)
"""transformers has kept a multimodal model's text under each of these names."""


class Family(ABC):
    """The defaults are Llama's."""

    model_types: tuple[str, ...]
    """The values of `model_type` in config.json. A multimodal model has one, and its language model another."""
    architectures: tuple[str, ...]
    prefixes: tuple[str, ...] = ("model.",)
    """A tensor's name may start with one of these, which the layouts leave out. The first that matches counts."""
    layers = "layers"
    vocabulary = VocabularyLayout()
    overflows_float16 = False
    """Whether the trained models have activations beyond float16's range."""

    def parse(self, raw_config: dict[str, Any]) -> Any:
        """Return the config of the language model, with the defaults that transformers gives it."""
        from transformers import AutoConfig

        config = AutoConfig.for_model(**raw_config)
        text = config.get_text_config(decoder=True)
        # Either level of a multimodal config may tie the head. One that was saved with its own values stays untied.
        text.tie_word_embeddings = text.tie_word_embeddings or config.tie_word_embeddings
        return text

    @abstractmethod
    def spec(self, config: Any) -> ModelSpec:
        """Raise NotTunedError for a setting that the layers do not implement."""

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(AttentionLayout(), MlpLayout())

    def layouts(
        self, spec: ModelSpec, options: ModelOptions, ranks: TensorParallelGroup
    ) -> Iterator[tuple[LayerLayout, LayerContext]]:
        for index in range(len(spec.layers)):
            yield self.layer(spec, index), LayerContext(spec, options, ranks, index, f"{self.layers}.{index}.")
