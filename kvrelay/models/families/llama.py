"""Llama, and the families that differ from it only in windows, biases or norms of queries and keys."""

from typing import Any

from kvrelay.models.config_fields import attention_layers, llama_spec, read_windows
from kvrelay.models.families.family import Family
from kvrelay.models.spec import ModelSpec


class Llama(Family):
    model_types = ("llama",)
    architectures = ("LlamaForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(config)


class Mistral(Family):
    model_types = ("mistral",)
    architectures = ("MistralForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(config, layers=attention_layers(config, read_windows(config)))


class Qwen2(Family):
    model_types = ("qwen2",)
    architectures = ("Qwen2ForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(config, layers=attention_layers(config, read_windows(config)), qkv_bias=True, out_bias=False)


class Qwen3(Family):
    model_types = ("qwen3",)
    architectures = ("Qwen3ForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(config, layers=attention_layers(config, read_windows(config)), query_key_norm=True)
