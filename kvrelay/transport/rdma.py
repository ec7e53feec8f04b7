"""Finds this machine's RDMA adapters, and checks a link's transport against --require-transport."""

import re
from pathlib import Path

from kvrelay.results import Requirement

ADAPTERS = Path("/sys/class/infiniband")
GPUS = Path("/proc/driver/nvidia/gpus")
MOST_RAILS = 4
INSTALL_ADVICE = (
    "The UCX in the ucxx wheel has no InfiniBand or RoCE modules. `deploy/node.sh install-ucx` installs one that has; "
    "see docs/deployment.md"
)


def adapter_ports() -> list[str]:
    """Return the RDMA adapters' ports as UCX names them, such as mlx5_0:1."""
    return sorted(f"{port.parent.parent.name}:{port.name}" for port in ADAPTERS.glob("*/ports/*"))


def rails_per_transfer() -> int:
    """Return how many adapter ports UCX may stripe a transfer over: as many as there are for each GPU.

    A further port would be another GPU's. That one is busy during the same hand-off, and too far away for GPUDirect.
    """
    gpus = max(1, len(list(GPUS.glob("*"))))
    return min(max(1, len(adapter_ports()) // gpus), MOST_RAILS)


def rails_rate() -> float | None:
    """Return the bytes a second of the fastest ports that one transfer may use."""
    # A port's file reads like "400 Gb/sec (4X NDR)".
    rates = sorted((float(path.read_text().split()[0]) for path in ADAPTERS.glob("*/ports/*/rate")), reverse=True)
    return sum(rates[: rails_per_transfer()]) * 1e9 / 8 or None


def loaded_library(name: str) -> Path | None:
    """Return the path of a shared library if this process has loaded it."""
    found = re.search(rf"/.*/{name}\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return Path(found[0]) if found else None


def is_rdma(transport: str) -> bool:
    return bool(re.match(r"ucx/(rc|dc|ud|srd|gga)(_|$)", transport))


def unmet_requirement(transport: str, required: Requirement | None) -> str | None:
    if (required == "rdma" and not is_rdma(transport)) or (required == "ucx" and transport == "tcp"):
        return f"the link runs over {transport}, and --require-transport is {required}; `kvrelay doctor` says why"
    return None
