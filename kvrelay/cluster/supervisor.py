"""Keeps the workers placed and running on a Ray cluster. After a restart, it recovers all of its state from Ray."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray

from kvrelay.cluster.actor_monitor import kill_all
from kvrelay.cluster.nodes import Resources, assign_resources, rank_slots, role_resource
from kvrelay.cluster.stopping import StopRequest
from kvrelay.cluster.worker_group import RankMonitor, WorkerGroup, remove_placement_group
from kvrelay.errors import SetupError
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Result, Roster
from kvrelay.progress import LINE_EVERY_S
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import ROLES, Role
from kvrelay.settings import Settings

if TYPE_CHECKING:
    from kvrelay.models.spec import ModelSpec

log = logging.getLogger(__name__)

PLACEMENT_TIMEOUT_S = 180.0
RECONCILE_INTERVAL_S = 1.0
STOP_TIMEOUT_S = 10.0


def live_nodes() -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


class WorkerSupervisor:
    """Unless the settings say to detach, the workers end with the process that created the supervisor."""

    def __init__(
        self, settings: Settings, secret: bytes, environment: dict[str, str], say: Callable[[str], None] = log.info
    ) -> None:
        """`say` gets a line whenever a slow load has made progress."""
        self._say = say
        self._said: dict[str, str] = {}
        self._said_at = -math.inf
        self._settings = settings
        self._secret = secret
        self._environment = environment
        self._spec: ModelSpec | None = None
        self._wanted: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        self._groups: dict[str, WorkerGroup] = {}
        self._placed_once = settings.by_role
        self._stopped = threading.Event()
        self._reconciling = threading.Lock()
        self._roster = self._build_roster()

    def roster(self) -> Roster:
        return self._roster

    def contexts(self, call: Callable[[ContextStore], Result]) -> Result:
        return call(ContextStore(self._settings.state_folder))

    def create_actors(self) -> None:
        """Have Ray start the workers' processes, without waiting. They load no model until `start`."""
        self._add_workers([node["Resources"] for node in live_nodes().values()])
        for monitor in self._monitors():
            monitor.poll()

    def start(self, stop: StopRequest, spec: "ModelSpec | None", on_ready: Callable[[WorkerInfo], None]) -> None:
        """Wait until every worker is up. Raise SetupError on the first failure, without a retry.

        Workers that are handed the model's `spec` start sooner, now and whenever they restart.
        """
        self._spec = spec
        deadline = time.monotonic() + PLACEMENT_TIMEOUT_S
        seen = set()
        while self._roster.missing:
            stop.check()
            self.reconcile()
            for info in self._roster.workers:
                if info.id not in seen:
                    seen.add(info.id)
                    on_ready(info)
            for group in self._groups.values():
                if group.problem:
                    raise SetupError(f"{group.name} did not start: {group.problem}")
            placed = sum(group.placed for group in self._groups.values())
            if placed < sum(self._wanted.values()) and time.monotonic() > deadline:
                raise SetupError(f"after {PLACEMENT_TIMEOUT_S:g} s, {'; '.join(self._roster.missing.values())}")
            if self._roster.missing:
                time.sleep(0.05)

    def start_reconciling(self, after_each: Callable[[], None] = lambda: None) -> None:
        """Call `reconcile` and then `after_each` periodically on a background thread, until stopped."""

        def run() -> None:
            while not self._stopped.wait(RECONCILE_INTERVAL_S):
                with self._reconciling:
                    try:
                        if not self._stopped.is_set():
                            self.reconcile()
                            after_each()
                    except Exception:  # Ray's head may be unreachable for a moment.
                        log.exception("Could not look after the workers")

        threading.Thread(target=run, name="supervisor", daemon=True).start()

    def stop_reconciling(self) -> None:
        """Call this before Ray is shut down. It waits for a round in progress, unless Ray has stopped answering."""
        self._stopped.set()
        if self._reconciling.acquire(timeout=STOP_TIMEOUT_S):
            self._reconciling.release()

    def stop(self) -> None:
        self.stop_reconciling()
        kill_all(monitor.actor for monitor in self._monitors())
        for name in self._groups:
            remove_placement_group(name)

    def reconcile(self) -> None:
        """Create the missing workers' actors, start the ranks that Ray has placed, and poll them all."""
        nodes = {name: node["Resources"] for name, node in live_nodes().items()}
        self._add_workers(list(nodes.values()))
        for group in self._groups.values():
            group.collect()
        # A machine is divided among the ranks on it, so without --by-role all are placed before any starts.
        self._placed_once |= all(group.placed for group in self._groups.values())
        for group in self._groups.values():
            for monitor in group.due_to_start() if self._placed_once else ():
                if (report := monitor.report) and report.node_id in nodes:
                    # A rank that is restarting keeps its part of its last node, to which it most likely returns.
                    others = [other.report or other.last_report for other in self._monitors() if other is not monitor]
                    neighbours = [other for other in others if other and other.node_id == report.node_id]
                    share = assign_resources(report, nodes[report.node_id], neighbours, self._settings.device)
                    group.start(monitor, share, self._secret, self._spec)
        for monitor in self._monitors():
            monitor.poll()
        self._roster = self._build_roster()
        self._show_progress()

    def _show_progress(self) -> None:
        loading = {name: str(group.loading) for name, group in self._groups.items() if group.loading}
        if loading.items() - self._said.items() and time.monotonic() > self._said_at + LINE_EVERY_S:
            self._said, self._said_at = loading, time.monotonic()
            self._say("Reading weights: " + ", ".join(f"{name} {progress}" for name, progress in loading.items()))

    def _monitors(self) -> list[RankMonitor]:
        return [monitor for group in self._groups.values() for monitor in group.monitors]

    def _add_workers(self, nodes: list[Resources]) -> None:
        """With --by-role, create as many workers as the nodes' role resources allow, whatever count was asked for."""
        settings = self._settings
        for role in ROLES:
            offered = int(sum(node.get(role_resource(role), 0) for node in nodes))
            count = offered // settings.degree(role) if settings.by_role else self._wanted[role]
            self._wanted[role] = max(getattr(settings, role), count)
            for name in (f"{role}-{index}" for index in range(count)):
                if name not in self._groups:
                    gpus = self._gpu_fraction(role, nodes)
                    self._groups[name] = WorkerGroup(name, role, settings, self._environment, gpus)

    def _gpu_fraction(self, role: Role, nodes: list[Resources]) -> float:
        settings = self._settings
        if settings.by_role:
            gpus, ranks = min((node.get("GPU", 0), rank_slots(node)) for node in nodes if role_resource(role) in node)
        else:
            gpus = sum(node.get("GPU", 0) for node in nodes)
            ranks = sum(count * settings.degree(each) for each, count in self._wanted.items())
        return 1 / math.ceil(ranks / gpus) if gpus and settings.device != "cpu" else 0.0

    def _build_roster(self) -> Roster:
        running = {name: group.info for name, group in self._groups.items() if group.info}
        missing: dict[str, str] = {}
        for role, wanted in self._wanted.items():
            lacking = wanted - sum(name.startswith(role) for name in running)
            absent = [name for name in (f"{role}-{index}" for index in range(wanted)) if name not in running]
            missing |= {name: f"{name} {self._why_missing(name, role)}" for name in absent[: max(lacking, 0)]}
        return Roster(tuple(running.values()), missing)

    def _why_missing(self, name: str, role: Role) -> str:
        group = self._groups.get(name)
        if group and group.placed:
            status = f"is loading the model, at {group.loading}" if group.loading else "is loading the model"
        elif self._settings.by_role:
            status = f"is waiting for a {role} node"
        else:
            status = "is waiting for Ray to place it"
        return f"{status}; last time, {group.problem}" if group and group.problem else status
