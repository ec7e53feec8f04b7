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
