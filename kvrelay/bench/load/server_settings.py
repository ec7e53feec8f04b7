"""Picks out, from what a server reports about itself, the settings that affect its speed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from kvrelay.results import ClusterStatus, WorkerStatus

ServerSettings = dict[str, str]


def kvrelay_settings(status: ClusterStatus) -> ServerSettings:
    """Describe each worker and the links. A tenant's key is shown neither."""
    settings = {worker.id: _describe_worker(worker, status.block_tokens) for worker in status.workers}
    if status.links:
        settings["links"] = ", ".join(sorted({link.transport for link in status.links}))
    return settings


def _describe_worker(worker: WorkerStatus, block_tokens: int) -> str:
    parts = [
        f"{worker.role} role",
        worker.device,
        worker.precision,
        f"{worker.backend} back end",
        f"{worker.kernels} kernels",
        f"cores {' '.join(map(str, worker.cores))}" if worker.cores else "shared cores",
        f"a pool of {worker.blocks_total * block_tokens} tokens",
    ]
    if worker.calibration:
        parts.append(f"prefill chunks of {worker.calibration.chunk_tokens} tokens")
    if worker.drafters:
        parts.append(f"speculation by {' and '.join(worker.drafters)}")
    if len(worker.ranks) > 1:
        parts.append(f"{len(worker.ranks)} ranks")
    parts += (f"a {tier.name} cache of {tier.capacity_bytes} bytes" for tier in worker.tiers)
    return ", ".join(parts)


def _llama_cpp_settings(props: dict[str, Any]) -> ServerSettings:
    slot = props.get("default_generation_settings")
    return _present(props, "build_info", "model_path", "total_slots") | _present(slot, "n_ctx")


def _present(report: object, *keys: str) -> ServerSettings:
    return {key: str(report[key]) for key in keys if isinstance(report, dict) and key in report}


class SettingsRoute(NamedTuple):
    path: str
    """This is relative to the server's /v1/."""
    read: Callable[[dict[str, Any]], ServerSettings]


SETTINGS_ROUTES = {
    "kvrelay": SettingsRoute("cluster", lambda status: kvrelay_settings(msgspec.convert(status, ClusterStatus))),
    "llamacpp": SettingsRoute("../props", _llama_cpp_settings),
    "vllm": SettingsRoute("../version", lambda report: _present(report, "version")),
}
"""The key is the `owned_by` that the server gives its models."""
