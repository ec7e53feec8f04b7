"""The settings that change what a model computes from a given checkpoint, and how."""

from dataclasses import dataclass

from kvrelay.results import KVCacheDtype, PoolForm, Quantization
from kvrelay.settings import Settings


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the setting of the same name."""

    pool_form: PoolForm = "kv"
    quantization: Quantization | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    enable_expert_parallel: bool = False
    """This changes only which rank computes what, so it is the one field that cache keys leave out."""

    @classmethod
    def of(cls, settings: Settings) -> "ModelOptions":
        return cls(settings.pool_form, settings.quantization, settings.kv_cache_dtype, settings.enable_expert_parallel)


DEFAULT_OPTIONS = ModelOptions()
