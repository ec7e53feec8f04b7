"""The settings that change what a model computes from a given checkpoint."""

from dataclasses import dataclass

from kvrelay.results import KVCacheDtype, PoolForm, Quantization
from kvrelay.settings import Settings


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the setting of the same name, and enters cache keys."""

    pool_form: PoolForm = "kv"
    quantization: Quantization | None = None
    kv_cache_dtype: KVCacheDtype = "auto"

    @classmethod
    def of(cls, settings: Settings) -> "ModelOptions":
        return cls(settings.pool_form, settings.quantization, settings.kv_cache_dtype)


DEFAULT_OPTIONS = ModelOptions()
