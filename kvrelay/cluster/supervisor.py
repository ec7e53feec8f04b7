"""Keeps the workers placed and started on a Ray cluster. It holds nothing that it cannot find again."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate

import ray

from kvrelay.cluster.actor_monitor import ActorMonitor, kill_all
from kvrelay.cluster.nodes import NodeInfo, Resources, assign_resources, places, role_resource
from kvrelay.cluster.stopping import StopRequest
from kvrelay.cluster.worker_group import WorkerGroup, free_place
from kvrelay.errors import SetupError
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import P, Result, Roster
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import ROLES, Role
from kvrelay.settings import Settings

log = logging.getLogger(__name__)

PLACEMENT_S = 180.0
TEND_EVERY_S = 1.0
LAST_ROUND_S = 10.0


def live_nodes() -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


class WorkerSupervisor:
    """Unless the settings say to detach, the workers end with the process that made this."""

    def __init__(self, settings: Settings, secret: bytes, environment: dict[str, str]) -> None:
        self._settings = settings
        self._secret = secret
        self._environment = environment
        self._wanted: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        self._crews: dict[str, WorkerGroup] = {}
        self._placed_once = settings.by_role
        self._stopped = threading.Event()
        self._tending = threading.Lock()
        self._roster = self._take_roll()

    def roster(self) -> Roster:
        return self._roster

    def contexts(
        self, method: Callable[Concatenate[ContextStore, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        return method(ContextStore(self._settings.state_folder), *args, **kwargs)

    def start(self, stop: StopRequest, on_ready: Callable[[WorkerInfo], None]) -> None:
        """Wait until every worker is up. Any failure is final."""
        placed_by, seen = time.monotonic() + PLACEMENT_S, set()
        while self._roster.missing:
            stop.check()
            self.tend()
            for info in self._roster.workers:
                if info.id not in seen:
                    seen.add(info.id)
                    on_ready(info)
            for crew in self._crews.values():
                if crew.problem:
                    raise SetupError(f"{crew.name} did not start: {crew.problem}")
            placed = sum(crew.placed for crew in self._crews.values())
            if placed < sum(self._wanted.values()) and time.monotonic() > placed_by:
                raise SetupError(f"after {PLACEMENT_S:g} s, {'; '.join(self._roster.missing.values())}")
            time.sleep(0.05)

    def start_reconciling(self, also: Callable[[], None] = lambda: None) -> None:
        """Tend the workers on a thread of its own, until `stop`."""

        def run() -> None:
            while not self._stopped.wait(TEND_EVERY_S):
                with self._tending:
                    try:
                        if not self._stopped.is_set():
                            self.tend()
                            also()
                    except Exception:  # Ray's head may be away for a moment
                        log.exception("Could not look after the workers")

        threading.Thread(target=run, name="fleet", daemon=True).start()

    def stop_reconciling(self) -> None:
        """Call this before Ray is shut down. It waits for a round in progress, unless Ray has stopped answering."""
        self._stopped.set()
        if self._tending.acquire(timeout=LAST_ROUND_S):
            self._tending.release()

    def stop(self) -> None:
        self.stop_reconciling()
        kill_all(watch.actor for watch in self._watches())
        for name in self._crews:
            free_place(name)

    def tend(self) -> None:
        nodes = {name: node["Resources"] for name, node in live_nodes().items()}
        self._add_workers(list(nodes.values()))
        for crew in self._crews.values():
            crew.collect()
        # A machine is divided among the ranks on it, so without roles all must have landed before one starts.
        self._placed_once |= all(crew.placed for crew in self._crews.values())
        for crew in self._crews.values():
            for watch in crew.due_to_start() if self._placed_once else ():
                if (site := watch.report) and site.node_id in nodes:
                    others = [other.report for other in self._watches() if other is not watch and other.report]
                    neighbours = [other for other in others if other.node_id == site.node_id]
                    share = assign_resources(site, nodes[site.node_id], neighbours, self._settings.device)
                    crew.start(watch, share, self._secret)
        for watch in self._watches():
            watch.ask()
        self._roster = self._take_roll()

    def _watches(self) -> list[ActorMonitor[NodeInfo]]:
        return [watch for crew in self._crews.values() for watch in crew.watches]

    def _add_workers(self, nodes: list[Resources]) -> None:
        """By role, there is a rank for each place that the nodes offer, be they more or fewer than were asked for."""
        settings = self._settings
        for role in ROLES:
            offered = int(sum(node.get(role_resource(role), 0) for node in nodes))
            count = offered // settings.degree(role) if settings.by_role else self._wanted[role]
            self._wanted[role] = max(getattr(settings, role), count)
            for name in (f"{role}-{index}" for index in range(count)):
                if name not in self._crews:
                    self._crews[name] = WorkerGroup(
                        name, role, settings, self._environment, self._gpu_fraction(role, nodes)
                    )

    def _gpu_fraction(self, role: Role, nodes: list[Resources]) -> float:
        settings = self._settings
        if settings.by_role:
            gpus, ranks = min((node.get("GPU", 0), places(node)) for node in nodes if role_resource(role) in node)
        else:
            gpus = sum(node.get("GPU", 0) for node in nodes)
            ranks = sum(count * settings.degree(its) for its, count in self._wanted.items())
        return 1 / -(-ranks // gpus) if gpus and settings.device != "cpu" else 0.0

    def _take_roll(self) -> Roster:
        running = {name: crew.info for name, crew in self._crews.items() if crew.info}
        missing: dict[str, str] = {}
        for role, wanted in self._wanted.items():
            lacking = wanted - sum(name.startswith(role) for name in running)
            absent = [name for name in (f"{role}-{index}" for index in range(wanted)) if name not in running]
            missing |= {name: f"{name} {self._absence(name, role)}" for name in absent[: max(lacking, 0)]}
        return Roster(tuple(running.values()), missing)

    def _absence(self, name: str, role: Role) -> str:
        crew = self._crews.get(name)
        if crew and crew.placed:
            doing = "is loading the model"
        elif self._settings.by_role:
            doing = f"is waiting for a {role} node"
        else:
            doing = "is waiting for Ray to place it"
        return f"{doing}; last time, {crew.problem}" if crew and crew.problem else doing
