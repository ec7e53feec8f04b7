"""Describes this machine's processor, so that a benchmark's result says what it was measured on."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

CPUINFO = Path("/proc/cpuinfo")
MATRIX_FEATURES = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")
"""A result records the x86 and ARM instruction sets that speed up matrix products, by their /proc/cpuinfo names."""


@dataclass(frozen=True)
class Processor:
    """The names are keys in saved JSON."""

    name: str
    cpus: int
    """This counts the logical processors that the command may run on."""
    features: tuple[str, ...]

    def __str__(self) -> str:
        return ", ".join((self.name, f"{self.cpus} CPUs", *self.features))


def this_processor() -> Processor:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return parse_cpuinfo(CPUINFO.read_text() if CPUINFO.exists() else "", cpus)


def parse_cpuinfo(text: str, cpus: int) -> Processor:
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}
    name = fields.get("model name") or platform.machine()
    # A virtual machine often gives several generations one name, and only these numbers tell them apart.
    numbers = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    features = tuple(feature for feature in MATRIX_FEATURES if feature in flags)
    return Processor(f"{name} ({', '.join(numbers)})" if numbers else name, cpus, features)
