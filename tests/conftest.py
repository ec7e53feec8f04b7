import faulthandler
import gc
import os
import signal
import sys
import tempfile
from collections import Counter

# Tiny models gain nothing from thread pools, whose idle threads spin on the cores that other tests need.
# The libraries read these variables as they load. A worker still sets its own thread count.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import pytest
import torch

# Triton reads this as it is imported, which transformers may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from kvrelay.routing.costs import Compression
from tests.support import tiny

EXIT_LIMIT_S = 60


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the marks that `-m` and xdist go by, before either reads them."""
    cases_seen = Counter()
    for item in items:
        # A group runs in one process, so that its tests can share a cluster. By default each file is a group.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
        if mark := item.get_closest_marker("slow_after"):
            cases_seen[item.function] += 1
            if cases_seen[item.function] > mark.args[0]:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Everything that has been imported stays for the whole run, so the garbage collector need not walk it."""
    gc.freeze()


def pytest_sessionfinish():
    """Triton reports objects that are still frozen at exit as leaks."""
    gc.unfreeze()


def pytest_unconfigure(config):
    """No test's time limit covers a thread that outlives the tests and keeps Python from exiting. Show it, and fail."""
    if not hasattr(config, "workerinput"):  # An xdist worker waits for the other workers, and xdist then ends it.
        faulthandler.dump_traceback_later(EXIT_LIMIT_S, exit=True, file=sys.__stderr__)


@pytest.fixture(scope="session", autouse=True)
def _no_outside_settings():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as state:
        for name in [name for name in os.environ if name.startswith("KVRELAY_")]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", state)
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_get_signals():
    """nohup and a shell's `&` ignore these. A child would inherit that, but does not inherit a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="module", autouse=True)
def _free_clusters():
    """FastAPI caches facts about each route's handler, which would keep every test's cluster in memory."""
    yield
    if module := sys.modules.get("fastapi.dependencies.models"):
        for cached in vars(module).values():
            if hasattr(cached, "cache_clear"):
                cached.cache_clear()
        gc.collect()


@pytest.fixture
def use_threads():
    """Yield a function that sets how many threads the CPU kernels run on, for this test alone."""
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.fixture
def uncompressed(monkeypatch):
    """A busy machine can make loopback measure slow enough for compression, which changes the bytes on the wire."""
    monkeypatch.setattr(Compression, "pays", lambda *_: False)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save(tiny.random_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def multi_head_folder(tmp_path_factory):
    return tiny.save(tiny.random_model(num_key_value_heads=4), tmp_path_factory.mktemp("multi-head"))


@pytest.fixture(scope="session")
def later(tmp_path_factory):
    """Two more checkpoints of the tiny model's shape, one of them in shards."""
    sizes = {1: "1GB", 2: "100KB"}
    return [
        tiny.save(tiny.random_model(seed=seed), tmp_path_factory.mktemp("later"), max_shard_size=size)
        for seed, size in sizes.items()
    ]
