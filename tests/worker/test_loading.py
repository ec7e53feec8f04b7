import psutil
import pytest

from kvrelay.errors import SetupError
from kvrelay.settings import Settings
from kvrelay.worker.loading import load_engine
from kvrelay.worker.resources import ResourceShare


def test_a_pool_too_large_for_the_worker_is_refused_with_both_sizes(tiny_folder):
    share = ResourceShare("cpu", (), psutil.Process().memory_info().rss + (1 << 30), 0.0)
    settings = Settings(model=str(tiny_folder), dtype="float32", pool_tokens=1 << 30)
    with pytest.raises(SetupError, match=r"takes 1310720 MiB, and each worker has \d+ MiB .* --pool-tokens"):
        load_engine("decode-0", settings, share)


def test_a_draft_model_is_quantized_too_and_its_kv_cache_counts_in_the_pool(tiny_folder):
    share = ResourceShare("cpu", (), psutil.Process().memory_info().rss + (1 << 30), 0.0)
    settings = Settings(model=str(tiny_folder), draft_model=str(tiny_folder), dtype="float32", quantization="int8")
    assert load_engine("decode-0", settings, share).executor.drafter._model.quantization
    with pytest.raises(SetupError, match="takes 2097152 MiB"):
        load_engine("decode-0", settings.model_copy(update={"pool_tokens": 1 << 30}), share)
