"""The checks that a worker runs on itself and its machine for `kvrelay doctor`.

Each check returns a finding and advice. Non-empty advice makes the finding a warning.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.engine import Engine
from kvrelay.kernels.memory import HUGE_PAGE_BYTES
from kvrelay.protocol.messages import short_version
from kvrelay.results import Check
from kvrelay.transport import rdma
from kvrelay.transport.ucx import Ucx

LOW_MEMORY_BYTES = 512 << 20
SHARED_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
PEER_MEMORY_DRIVER = Path("/sys/module/nvidia_peermem")


def run_checks(name: str, engine: Engine, ucx: Ucx | None) -> Iterator[Check]:
    for topic, (finding, advice) in {
        "model": _model(engine),
        "memory": _memory(engine),
        "kernels": _kernels(engine),
        **_huge_pages(engine),
        **_network(ucx),
        "GPU-direct": _gpu_direct(engine, ucx),
    }.items():
        check = partial(Check, subject=name, topic=topic, finding=finding)
        yield check(level="warning", advice=advice) if advice else check(level="ok")


def _model(engine: Engine) -> tuple[str, str]:
    model, fingerprint = engine.model, engine.model.fingerprint
    finding = f"on the {model.backend} back end in {fingerprint.dtype}, weights {short_version(fingerprint.weights)}"
    return finding, f"Each token recomputes its whole sequence, since {model.immovable}" if model.immovable else ""


def _memory(engine: Engine) -> tuple[str, str]:
    tokens = engine.cache.pool.size * BLOCK_TOKENS
    context = engine.model.spec.max_positions
    spare = psutil.virtual_memory()
    finding = f"a pool of {tokens:,} tokens for a context of {context:,}; {spare.available / 2**30:.1f} GiB of RAM free"
    if spare.available < LOW_MEMORY_BYTES:
        return finding, "The machine is nearly out of memory. Lower --pool-tokens, or run fewer workers on it"
    return finding, "Requests are limited to the pool; --pool-tokens raises that" if tokens < context else ""


def _kernels(engine: Engine) -> tuple[str, str]:
    kernels = engine.model.kernels
    step_ms = 1e3 * engine.scheduler.costs.decode_s(1, 0)
    finding = f"{kernels.name} on {kernels.device.type}; a decode step takes {step_ms:.1f} ms"
    needs = {
        "cpu": "AVX2, and g++ when kvrelay is installed",
        "cuda": "compute capability 8.0, Triton, a C compiler and Python's headers",
    }
    could_be_faster = kernels.name == "reference" and engine.model.backend == "tuned"
    return finding, f"The fast kernels need {needs[kernels.device.type]}" if could_be_faster else ""


def _huge_pages(engine: Engine) -> dict[str, tuple[str, str]]:
    """The pool's pages stand for the weights' too, which are allocated in the same way."""
    if not (pool := engine.storage.largest_pool.shared) or len(pool.bytes) < HUGE_PAGE_BYTES:
        return {}
    if re.search(r"ShmemPmdMapped: +[1-9]", Path("/proc/self/smaps").read_text()):
        return {"huge pages": ("in use for shared memory", "")}
    advice = "Steps are slower without them. Use Linux 6.1 or later, or write `advise` to " + SHARED_HUGE_PAGES
    return {"huge pages": ("not in use for shared memory", advice)}


def _network(ucx: Ucx | None) -> dict[str, tuple[str, str]]:
    if ucx is None:
        return {"UCX": ("not in use", "On Linux, install ucxx-cu13, and leave --transport at auto")}
    library, ports = rdma.loaded_library("libucp"), rdma.adapter_ports()
    module = rdma.loaded_library("libuct_ib")
    modules = (f"loaded, from {module.parent}", "") if module else ("missing", rdma.INSTALL_ADVICE)
    if usable := [transport for transport in ucx.transports if rdma.is_rdma(f"ucx/{transport}")]:
        adapters = (f"{', '.join(ports)}, through {', '.join(usable)}", "")
    elif ports:
        advice = "Check that the ports are up, /dev/infiniband is open to this process, and `ulimit -l` is unlimited"
        adapters = (f"{', '.join(ports)}, but UCX can use none", advice if module else rdma.INSTALL_ADVICE)
    else:
        adapters = ("none", "RDMA needs an InfiniBand or RoCE adapter and its kernel driver")
    return {
        "UCX": (f"{ucx.version}, from {library.parent if library else 'an unknown place'}, on {ucx.devices}", ""),
        "InfiniBand modules": modules,
        "RDMA adapters": adapters,
    }


def _gpu_direct(engine: Engine, ucx: Ucx | None) -> tuple[str, str]:
    kernels = engine.model.kernels
    if kernels.device.type != "cuda":
        return "not in use: this worker has no GPU", ""
    staged = "not in use: the KV cache is staged through host memory"
    if kernels.name != "triton":
        return staged, "It needs the triton kernels"
    if not (ucx and ucx.reaches_gpu):
        return staged, "It needs a UCX that is built with CUDA, and `cuda` in UCX_TLS if that is set"
    finding = "UCX is handed the GPU's memory on every link but TCP, unless staging is faster; nvidia_peermem is"
    if PEER_MEMORY_DRIVER.exists():
        return f"{finding} loaded", ""
    return f"{finding} not loaded", "Without it or dma-buf, UCX stages that memory for RDMA: `modprobe nvidia_peermem`"
