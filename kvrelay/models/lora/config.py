"""Reads peft's adapter_config.json, and refuses each option that plain LoRA on linear layers would get wrong."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.errors import ModelError
from kvrelay.models.lora.files import CONFIG_FILE, read_config_text

Value = TypeVar("Value")
Rank = Annotated[int, Meta(ge=1, lt=2**31)]

ALL_LINEAR = "all-linear"
WITHOUT_EFFECT = frozenset(
    (
        *("peft_type", "peft_version", "task_type", "auto_mapping", "revision", "inference_mode", "runtime_config"),
        *("lora_dropout", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
        # peft keeps an initialization's settings when it converts the adapter to plain LoRA.
        *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
        "fan_in_fan_out",  # It describes the base weights. The adapter's tensors have one layout either way.
    )
)
"""These options describe the file or the training, or matter only beside an option that is refused."""
UNSUPPORTED = {
    "use_dora": "DoRA",
    "bias": "training the base model's biases",
    "lora_bias": "a bias in the adapter",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training tokens' embeddings",
    "target_parameters": "adapting parameters such as experts or their router",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QALoRA",
}
UNSET: tuple[object, ...] = (None, False, "none", "", [], {})
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other values of `init_lora_weights` change the base weights before training."""


class LoraConfig(Struct, frozen=True):
    """Each field has peft's name and default. A `module` is a full name, such as model.layers.0.mlp.up_proj."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    base_model_name_or_path: str = ""

    @property
    def largest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Return whether peft would adapt this linear layer. `target_modules` must be set."""
        assert self.target_modules is not None
        targets = self.target_modules
        if _selects(self.exclude_modules, module):
            return False
        if isinstance(targets, str) and targets.lower() == ALL_LINEAR:
            return True
        # peft limits only abbreviated names to `layers_to_transform`.
        if isinstance(targets, str) or module in targets:
            return _selects(targets, module)
        return _selects(targets, module) and self._is_in_chosen_layer(module)

    def _is_in_chosen_layer(self, module: str) -> bool:
        if not (layers := _as_list(self.layers_to_transform)):
            return True
        patterns = _as_list(self.layers_pattern or r"[^.]+")
        found = (re.search(rf"(?:^|\.)(?:{pattern})\.(?P<layer>\d+)\.", module) for pattern in patterns)
        return next((int(match["layer"]) in layers for match in found if match), False)


def read_lora_config(folder: Path) -> LoraConfig:
    return parse_lora_config(read_config_text(folder / CONFIG_FILE))


def parse_lora_config(text: str) -> LoraConfig:
    try:
        stated = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"{CONFIG_FILE} should be a JSON object with finite numbers: {error}") from None
    _refuse_unsupported(stated)
    try:
        config = msgspec.convert({name: value for name, value in stated.items() if value is not None}, LoraConfig)
    except msgspec.ValidationError as error:
        raise ModelError(f"{CONFIG_FILE} has a bad value: {error}") from None
    _check_regexes(config)
    return config


def _refuse_unsupported(stated: Mapping[str, Any]) -> None:
    if (kind := stated.get("peft_type")) != "LORA":
        raise ModelError(f"peft_type in {CONFIG_FILE} is {kind!r:.80}, and only LORA is supported")
    if (task := stated.get("task_type")) not in ("CAUSAL_LM", None):
        raise ModelError(f"task_type in {CONFIG_FILE} is {task!r:.80}, and only CAUSAL_LM adapters generate text")
    if (init := stated.get("init_lora_weights")) not in PLAIN_INITS:
        raise ModelError(
            f"init_lora_weights in {CONFIG_FILE} is {init!r:.80}, which changed the base weights before training; "
            "convert it to plain LoRA with save_pretrained's path_initial_model_for_weight_conversion, or merge it"
        )
    known = {*LoraConfig.__struct_fields__, *WITHOUT_EFFECT, "init_lora_weights"}
    for name, value in stated.items():
        if name not in known and value not in UNSET:
            problem = (
                f"{UNSUPPORTED[name]} is not supported;"
                if name in UNSUPPORTED
                else "kvrelay does not know that option; remove it if it does not change the output, or else"
            )
            raise ModelError(
                f"{CONFIG_FILE} sets {name[:80]} to {value!r:.80}, and {problem} "
                "merge the adapter into the model, and serve that"
            )


def _check_regexes(config: LoraConfig) -> None:
    selections = {"target_modules": config.target_modules, "exclude_modules": config.exclude_modules}
    regexes = [(option, regex) for option, regex in selections.items() if isinstance(regex, str)]
    for option in ("rank_pattern", "alpha_pattern", "layers_pattern"):
        stated = getattr(config, option)
        regexes += [(option, f"(?:{regex})") for regex in ([stated] if isinstance(stated, str) else stated)]
    for option, regex in regexes:
        try:
            re.compile(regex)
        except re.error as error:
            raise ModelError(f"{option} in {CONFIG_FILE} has the bad regex {regex!r:.80}: {error}") from None


def _selects(selection: list[str] | str, module: str) -> bool:
    """A string is a regex for the whole name. A list has whole names, or their last parts."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, module))
    return any(f".{module}".endswith(f".{name}") for name in selection)


def _by_pattern(values: Mapping[str, Value], module: str, default: Value) -> Value:
    """The first key that matches the last parts of the module's name wins."""
    return next((value for regex, value in values.items() if _last_parts(regex).search(module)), default)


@lru_cache(maxsize=8192)
def _last_parts(regex: str) -> re.Pattern[str]:
    """A large model's `rank_pattern` can have a key for each module, which is more than `re` itself caches."""
    return re.compile(rf"(?:^|\.)(?:{regex})$")


def _as_list(value: list[Value] | Value) -> list[Value]:
    return value if isinstance(value, list) else [value]
