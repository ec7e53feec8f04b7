"""What loading would let through in new weights for a running model: another config, or training that diverged."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from kvrelay.errors import ModelError
from kvrelay.models.checkpoint import not_finite
from kvrelay.models.config import read_spec
from kvrelay.models.config_file import read_config
from kvrelay.models.general.config import GeneralSpec
from kvrelay.models.model import Model, SpecLimits
from kvrelay.models.spec import ModelSpec
from kvrelay.models.weights import DERIVED_TENSORS

INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "_token_id")
"""The endings of keys that trainers change, and that have no bearing on the logits."""


def validate_new_weights(model: Model, folder: Path) -> None:
    if (folder / "config.json").exists():
        served, new = _settings(model.spec), _settings_in(folder, model.spec)
        for key in sorted(served.keys() & new.keys()):
            if served[key] != new[key]:
                values = f"{new[key]!r:.200}, and the running one's is {served[key]!r:.200}"
                raise ModelError(f"config.json describes another model: its {key} is {values}")
    if name := next((name for name in not_finite(folder) if not DERIVED_TENSORS.fullmatch(name)), None):
        raise ModelError(f"{name} holds a NaN or an infinity")


def _settings(spec: SpecLimits) -> dict[str, Any]:
    if isinstance(spec, GeneralSpec):
        return _bearing(spec.config.to_dict())
    assert isinstance(spec, ModelSpec)
    return {field.name: getattr(spec, field.name) for field in fields(spec) if field.repr}


def _settings_in(folder: Path, like: SpecLimits) -> dict[str, Any]:
    if not isinstance(like, GeneralSpec):
        return _settings(read_spec(folder))
    stated = read_config(folder)
    try:
        # By the running config's class, so that no code which the new one names is run.
        return _bearing(type(like.config).from_dict(dict(stated)).to_dict() | {"model_type": stated["model_type"]})
    except Exception as error:  # transformers' validators share no base class
        raise ModelError(f"config.json is not a valid {like.config.model_type} config: {error!r}") from error


def _bearing(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not str(key).endswith(INCIDENTAL)}
    return {key: _bearing(value) if isinstance(value, dict) else value for key, value in kept.items()}
