"""What this machine has for RDMA, and whether a link uses it."""

import re
from pathlib import Path

from kvrelay.results import Requirement

ADAPTERS = Path("/sys/class/infiniband")
INSTALL_ADVICE = (
    "The UCX in the ucxx wheel has no InfiniBand or RoCE modules. `deploy/node.sh install-ucx` installs one that has; "
    "see docs/deployment.md"
)


def adapter_ports() -> list[str]:
    """As UCX names them, such as mlx5_0:1."""
    return sorted(f"{port.parent.parent.name}:{port.name}" for port in ADAPTERS.glob("*/ports/*"))


def loaded_library(name: str) -> Path | None:
    """Where this process got a shared library from, if it has it."""
    found = re.search(rf"/.*/{name}\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return Path(found[0]) if found else None


def is_rdma(transport: str) -> bool:
    return bool(re.match(r"ucx/(rc|dc|ud|srd|gga)(_|$)", transport))


def unmet_requirement(transport: str, required: Requirement | None) -> str | None:
    if (required == "rdma" and not is_rdma(transport)) or (required == "ucx" and transport == "tcp"):
        return f"the link runs over {transport}, and --require-transport is {required}; `kvrelay doctor` says why"
    return None
