"""Refuses new weights that would load but must not be served: those of another config, or of diverged training."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from kvrelay.errors import ModelError
from kvrelay.models.checkpoint import not_finite
from kvrelay.models.config import read_spec
from kvrelay.models.config_file import read_config
from kvrelay.models.general.config import GeneralSpec
from kvrelay.models.model import Model, SpecLimits
from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.spec import ModelSpec
from kvrelay.models.weights import ACTIVATION_SCALES, DERIVED_TENSORS

IGNORED_KEY_SUFFIXES = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "_token_id")
"""Trainers change the config keys that end in these, and none of them affects the logits."""


def validate_new_weights(model: Model, folder: Path) -> None:
    if (folder / "config.json").exists():
        served = _settings(model.spec)
        new = _settings_in(folder, model.spec)
        if (old := served.get("quantization")) != (other := new.get("quantization")):
            raise ModelError(_quantization_mismatch(old, other))
        for key in sorted(served.keys() & new.keys()):
            if served[key] != new[key]:
                values = f"{new[key]!r:.200}, and the running one's is {served[key]!r:.200}"
                raise ModelError(f"config.json describes another model: its {key} is {values}")
    for name in not_finite(folder):
        if not (DERIVED_TENSORS.fullmatch(name) or ACTIVATION_SCALES.fullmatch(name)):
            raise ModelError(f"{name} holds a NaN or an infinity")


def _quantization_mismatch(served: QuantizationSpec | None, new: QuantizationSpec | None) -> str:
    served_label, new_label = (f"quantized ({spec.label})" if spec else "not quantized" for spec in (served, new))
    if served_label == new_label:
        return f"the checkpoint is {new_label} with other settings or targets than the running model's"
    return f"the checkpoint is {new_label}, and the one that the service started on is {served_label}"


def _settings(spec: SpecLimits) -> dict[str, Any]:
    if isinstance(spec, GeneralSpec):
        return _without_ignored_keys(spec.config.to_dict())
    assert isinstance(spec, ModelSpec)
    return {field.name: getattr(spec, field.name) for field in fields(spec) if field.repr}


def _settings_in(folder: Path, served: SpecLimits) -> dict[str, Any]:
    if not isinstance(served, GeneralSpec):
        return _settings(read_spec(folder))
    raw_config = read_config(folder)
    try:
        # Parse with the running config's class, so that no code named by the new config runs.
        return _without_ignored_keys(
            type(served.config).from_dict(dict(raw_config)).to_dict() | {"model_type": raw_config["model_type"]}
        )
    except Exception as error:  # transformers' validation errors have no common base class.
        raise ModelError(f"config.json is not a valid {served.config.model_type} config: {error!r}") from error


def _without_ignored_keys(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not str(key).endswith(IGNORED_KEY_SUFFIXES)}
    return {key: _without_ignored_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}
