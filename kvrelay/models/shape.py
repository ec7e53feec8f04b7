"""Counts a model's weights, KV cache and FLOPs from its config, for the planner. It needs no torch or transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.errors import ModelError
from kvrelay.models.config_file import read_whole_config
from kvrelay.models.hub import locate_config, read_json
from kvrelay.models.quantization.config import read_quantization
from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.shape_built_in import BUILT_IN, built_in_config
from kvrelay.models.shape_families import Config, Family, read_family
from kvrelay.models.shape_mixers import ConfigReader, count_mixers, sliding_window


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Counts are for all layers together, and leave out norms, biases and learned positions."""

    layers: int
    weights: int
    mixer_weights: int
    """The weights of attention, or of the recurrent layers that take its place."""
    mlp_weights: int
    expert_weights: int
    """This much of `mlp_weights` is in routed experts."""
    experts: int
    active_experts: int
    """A token is routed to this many of a layer's `experts`. Both are 0 for a dense model."""
    active_weights: int
    """The weights that one token is multiplied by, excluding the LM head."""
    output_weights: int
    kv_values: int
    """The KV cache values of one token. Under MLA these are the latent and the RoPE key."""
    windowed_values: int
    """This many of `kv_values` are kept only within `sliding_window`, or until power retention folds them."""
    sliding_window: int | None
    folds: bool
    """Whether the layers use power retention, which folds older tokens into recurrent state."""
    switch_over_seq_len: int | None
    kv_heads: int
    """With more devices than this, KV heads are replicated. MLA's latent counts as one head."""
    hidden_values: int
    """The hidden state values of one token, excluding the first layer's input, which is the token's embedding."""
    projection_weights: int
    """The weights that project a token's hidden states to its `kv_values`."""
    prefill_pair_flops: int
    """The attention FLOPs of one prefill token against one earlier token."""
    decode_pair_flops: int
    """The same for a decode token. It differs under MLA, where decode attends to the wider latent."""
    conv_state_values: int
    recurrent_values: int
    """With `conv_state_values`, a sequence's fixed-size state. Recurrent values are float32 under any dtype."""
    padding_values: int
    max_positions: int | None
    quantization: QuantizationSpec | None
    """The checkpoint's quantization, if it is one that kvrelay loads."""
    caveats: tuple[str, ...]


def find_shape(model: str) -> Shape:
    """Return the shape of a folder, a config file, a built-in model (by any spelling) or a model on the hub."""
    return read_shape(_find_config(model))


def read_shape(raw_config: Config) -> Shape:
    """Count what transformers would build from the config. A family that has not been checked is refused."""
    family, config = read_family(raw_config)
    count = ConfigReader(config)
    layers, hidden_size = count("num_hidden_layers"), count("hidden_size")
    mixers = count_mixers(family, count, layers, hidden_size)
    shared_weights, expert_weights = _mlps(family, count, layers, hidden_size)
    mlp_weights = shared_weights + expert_weights
    experts = count("num_experts") if expert_weights else 0
    active_experts = min(experts, count("num_experts_per_tok")) if experts else 0
    active_mlp_weights = shared_weights + (expert_weights // experts * active_experts if experts else 0)
    # OPT's embeddings may be narrower than its layers, with a projection on the way in and another on the way out.
    is_opt = config["model_type"] == "opt"
    embedding_width = count("word_embed_proj_dim", default=hidden_size) if is_opt else hidden_size
    projections = 0 if embedding_width == hidden_size else 2 * embedding_width * hidden_size
    output = count("vocab_size") * embedding_width
    embeddings = output if config.get("tie_word_embeddings") else 2 * output
    quantization, quantization_caveats = _quantization(raw_config)
    return Shape(
        layers=layers,
        weights=mixers.weights + mlp_weights + projections + embeddings,
        mixer_weights=mixers.weights,
        mlp_weights=mlp_weights,
        expert_weights=expert_weights,
        experts=experts,
        active_experts=active_experts,
        active_weights=mixers.weights + active_mlp_weights + projections,
        output_weights=output,
        kv_values=mixers.kv_values,
        windowed_values=mixers.windowed_values,
        sliding_window=sliding_window(family, count) if mixers.windowed_values else None,
        folds=family.mixer == "retention",
        switch_over_seq_len=count("switch_over_seq_len", default=0) or None,
        kv_heads=_kv_heads(family, count),
        hidden_values=0 if mixers.recurrent_values else (layers - 1) * hidden_size,
        projection_weights=hidden_size * mixers.kv_values,
        prefill_pair_flops=mixers.prefill_pair_flops,
        decode_pair_flops=mixers.decode_pair_flops,
        conv_state_values=mixers.conv_state_values,
        recurrent_values=mixers.recurrent_values,
        padding_values=mixers.padding_values,
        max_positions=count("max_position_embeddings", default=0) or None,
        quantization=quantization,
        caveats=_caveats(raw_config, config, family) + quantization_caveats,
    )


def _find_config(model: str) -> Config:
    config = built_in_config(model)
    if config and not Path(model).exists():
        return config
    try:
        path = locate_config(model)
    except ModelError as error:
        raise ModelError(f"{error}. The built-in shapes are {', '.join(BUILT_IN)}") from None
    return read_whole_config(path.parent) if path.name == "config.json" else read_json(path)


def _quantization(raw_config: Config) -> tuple[QuantizationSpec | None, tuple[str, ...]]:
    """Return the checkpoint's quantization, or a caveat if kvrelay would refuse it."""
    try:
        return read_quantization(raw_config), ()
    except ModelError as error:
        return None, (f"The weights are counted as if they were not quantized: {error}.",)


def _kv_heads(family: Family, count: ConfigReader) -> int:
    if family.mixer in ("attention", "delta_net", "retention"):
        return count("num_key_value_heads", default=count("num_attention_heads"))
    return 1


def _mlps(family: Family, count: ConfigReader, layers: int, hidden_size: int) -> tuple[int, int]:
    """Return the MLPs' weights that every token uses, and those of the routed experts."""
    if family.mlp == "none":
        return 0, 0
    unit_weights = hidden_size * (2 if family.mlp == "plain" else 3)
    if family.mlp in ("gated", "plain"):
        usual_size = 4 * hidden_size if count.config["model_type"] in ("gpt2", "gptj") else None
        weights = layers * count("intermediate_size", default=usual_size) * unit_weights
        return weights, 0
    sparse = _moe_layers(family, count, layers)
    experts = count("num_experts")
    always_active = sparse.layers * (sparse.shared_size * unit_weights + (experts + sparse.shared_gates) * hidden_size)
    if dense_layers := layers - sparse.layers:
        dense_size = count("intermediate_size_mlp" if family.mlp == "llama4_moe" else "intermediate_size")
        always_active += dense_layers * dense_size * unit_weights
    per_expert = sparse.layers * sparse.expert_size * unit_weights
    return always_active, experts * per_expert


class _MoELayers(NamedTuple):
    layers: int
    expert_size: int
    shared_size: int = 0
    """The total intermediate size of the shared experts, which every token uses."""
    shared_gates: int = 0


def _moe_layers(family: Family, count: ConfigReader, layers: int) -> _MoELayers:
    match family.mlp:
        case "deepseek_moe":
            size = count("moe_intermediate_size")
            dense_layers = count("first_k_dense_replace", default=0)
            return _MoELayers(max(0, layers - dense_layers), size, size * count("n_shared_experts", default=0))
        case "qwen_moe":
            step = count("decoder_sparse_step", default=1)
            shared_size = count("shared_expert_intermediate_size", 0)
            on_step = range(step - 1, layers, step)
            moe_layers = len(on_step) - _listed_among(count.listed("mlp_only_layers") or [], on_step)
            gates = 1 if "shared_expert_intermediate_size" in count.config else 0
            return _MoELayers(moe_layers, count("moe_intermediate_size"), shared_size, gates)
        case "llama4_moe":
            size = count("intermediate_size")
            listed = count.listed("moe_layers")
            if listed is None:
                return _MoELayers(layers // count("interleave_moe_layer_step", default=1), size, size)
            return _MoELayers(_listed_among(listed, range(layers)), size, size)
    return _MoELayers(layers, count("intermediate_size"))


def _listed_among(listed: list[Any], layers: range) -> int:
    return len({layer for layer in listed if isinstance(layer, int) and layer in layers})


def _caveats(raw_config: Config, config: Config, family: Family) -> tuple[str, ...]:
    sliding = config.get("sliding_window") and config.get("use_sliding_window", True)
    keeps_all = (sliding and not family.windowed_layers) or config.get("attention_chunk_size")
    return tuple(
        caveat
        for applies, caveat in (
            (raw_config["model_type"] != config["model_type"], "Only the text model is counted."),
            (keeps_all, "Attention is priced without its window, since the general back end keeps the whole KV cache."),
        )
        if applies
    )
