"""Refuses an adapter whose config clearly names another base model. Models of one shape differ in nothing else."""

import re
from pathlib import Path

from kvrelay.errors import ModelError
from kvrelay.models.lora.config import LoraConfig
from kvrelay.models.lora.files import CONFIG_FILE

HUB_NAME = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)")
HUB_CACHE_FOLDER = re.compile(r".*/models--[\w.-]+?--(?P<name>[\w.-]+)/snapshots/\w+/?")
PARAMETER_COUNT = re.compile(r"(?<![a-z])\d+[bm](?![a-z])")
"""A relative path looks like a name on the hub, so a name counts only if it gives a size, as in Qwen/Qwen3-8B."""
PACKAGING = re.compile(
    r"meta|hf|unsloth|bnb|awq|gptq|mlx|quantized|dynamic|static|block|nf4|(int|fp|bf|mxfp|nvfp)\d+|\d+bits?|w\d+a\d+"
)
"""These words tell the copies and quantized twins of one model apart."""


def check_base_model(config: LoraConfig, served: str) -> None:
    """`served` is the `model` setting. A local folder may be a copy of any model, so only hub names are compared."""
    if HUB_NAME.fullmatch(served) and Path(served).is_dir():
        return
    own, trained_on = _words(served), _words(config.base_model_name_or_path)
    if own and trained_on and own != trained_on:
        raise ModelError(
            f"base_model_name_or_path in {CONFIG_FILE} is {config.base_model_name_or_path!r:.200}, and this server "
            f"has {_hub_name(served)}; set it to null if the adapter is meant for this model"
        )


def _hub_name(model: str) -> str:
    match = HUB_NAME.fullmatch(model) or HUB_CACHE_FOLDER.fullmatch(model)
    return match["name"] if match else ""


def _words(model: str) -> list[str]:
    name = _hub_name(model).lower()
    words = re.split(r"[-_.]+", name) if PARAMETER_COUNT.search(name) else []
    return [word for word in words if not PACKAGING.fullmatch(word)]
