"""The LoRA adapters in a worker's memory. Every version of its weights shares them."""

from collections.abc import Callable

from kvrelay.engine.engine import Engine
from kvrelay.kernels.lora import Adapter
from kvrelay.models.decoder import Decoder


def loaded_adapters(engine: Engine) -> dict[str, Adapter]:
    """Return the model's own dict of adapters by version. The general back end has none."""
    return engine.model.adapters if isinstance(engine.model, Decoder) else {}


def drop_adapters(engine: Engine, is_wanted: Callable[[str], bool]) -> list[str]:
    """Drop and return the adapters that are neither wanted nor in use."""
    loaded, in_use = loaded_adapters(engine), {sequence.job.adapter for sequence in engine.scheduler.sequences}
    dropped = [version for version in loaded if not (is_wanted(version) or version in in_use)]
    for version in dropped:
        del loaded[version]
    return dropped
