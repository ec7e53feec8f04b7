"""The controller of a detached service: one Ray actor that outlives its command, and restarts workers and gateways."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.cluster.actor_monitor import ActorMonitor, kill_all
from kvrelay.cluster.stopping import StopRequest
from kvrelay.cluster.supervisor import WorkerSupervisor, live_nodes
from kvrelay.cluster.worker_group import remove_placement_group
from kvrelay.errors import KvrelayError, SetupError, UnavailableError
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Directory, Result, Roster
from kvrelay.settings import Settings
from kvrelay.transport.handshake import new_secret

NAME = "controller"
RAY_BOOTSTRAP_CONFIG = "~/ray_bootstrap_config.yaml"
FIRST_GATEWAY_S = 300.0

HostGateway = Callable[[Settings, bytes, Directory, Callable[[str], None]], None]
"""A function that runs a gateway until it is stopped. It passes the gateway's addresses to its callback."""


def detach(settings: Settings, host_gateway: HostGateway, stop: StopRequest) -> str:
    """Start the service from this node, and return its first gateway's addresses. Workers may join later."""
    if _find_actor(NAME):
        raise SetupError("kvrelay is already serving on this Ray cluster; `kvrelay stop --ray-address auto` ends it")
    here = ray.get_runtime_context().get_node_id()
    controller = _create_on_node(Controller, NAME, here, settings, new_secret(), host_gateway)
    try:
        deadline = time.monotonic() + FIRST_GATEWAY_S
        while not (addresses := ray.get(controller.first_gateway.remote(), timeout=FIRST_GATEWAY_S)):
            stop.check()
            if time.monotonic() > deadline:
                raise SetupError(f"no gateway was listening after {FIRST_GATEWAY_S:g} s")
            time.sleep(0.2)
    except BaseException as error:
        stop_detached()
        if isinstance(error, ray.exceptions.RayError):
            raise SetupError(f"the service did not start: {getattr(error, 'cause', None) or error}") from error
        raise
    return str(addresses)


def stop_detached() -> bool:
    """Kill the service's actors, and return whether there were any. This works even if they do not answer."""
    found = bool(ray.util.list_named_actors())
    kill_all(filter(None, [_find_actor(NAME)]))  # The controller goes first, or it would replace the others.
    names = ray.util.list_named_actors()
    kill_all(filter(None, map(_find_actor, names)))
    for name in names:
        remove_placement_group(name)
    return found


class Controller:
    def __init__(self, settings: Settings, secret: bytes, host_gateway: HostGateway) -> None:
        logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s", level=logging.INFO)
        self._gateway_count = settings.gateways
        self._gateway_arguments = (settings, secret, host_gateway)
        self._own_node = ray.get_runtime_context().get_node_id()
        self._gateways: dict[str, ActorMonitor[str]] = {}
        self._hosts = _listed_hosts()
        self._missing: dict[str, str] = {}
        self._supervisor = WorkerSupervisor(settings, secret, {})
        self._reconcile_gateways()
        self._supervisor.start_reconciling(after_each=self._reconcile_gateways)

    def report(self) -> Roster:
        roster = self._supervisor.roster()
        return Roster(roster.workers, roster.missing | self._missing)

    def contexts(self, call: Callable[[ContextStore], object]) -> object:
        """Run `call` on the ContextStore. A KvrelayError is returned rather than raised, because Ray would wrap it."""
        try:
            return self._supervisor.contexts(call)
        except KvrelayError as error:
            return error

    def first_gateway(self) -> str | None:
        monitor = self._gateways[self._own_node]
        if monitor.problem:
            raise SetupError(monitor.problem)
        return monitor.report

    def stop(self) -> None:
        """Stop the workers now. The gateways and the controller stop a second later, so that this call is answered."""

        def finish() -> None:
            kill_all(monitor.actor for monitor in self._gateways.values())
            ray.kill(ray.get_actor(NAME))

        self._supervisor.stop()
        threading.Timer(1.0, finish).start()

    def _reconcile_gateways(self) -> None:
        nodes = live_nodes()
        for node in self._gateways.keys() - nodes.keys():
            ray.kill(self._gateways.pop(node).actor)
        # Prefer this node, and then nodes that already run a gateway, as they do after the controller restarts.
        if lacking := self._gateway_count - len(self._gateways):
            vacant = nodes.keys() - self._gateways.keys()
            preferred = sorted(vacant, key=lambda node: (node != self._own_node, not _find_actor(f"gateway-{node}")))
            for node in preferred[:lacking]:
                create = partial(_create_on_node, GatewayActor, f"gateway-{node}", node, *self._gateway_arguments)
                self._gateways[node] = ActorMonitor(f"the gateway on {nodes[node]['NodeManagerAddress']}", create)

        missing = {}
        for monitor in self._gateways.values():
            monitor.collect()
            monitor.poll()
            if monitor.report:
                monitor.problem = None
            else:
                last_failure = f"; last time, {monitor.problem}" if monitor.problem else ""
                missing[monitor.name] = f"{monitor.name} is starting{last_failure}"
        if lacking := self._gateway_count - len(self._gateways):
            missing["gateways"] = f"{lacking} of {self._gateway_count} gateways have no node to run on"
        joined = {node["NodeManagerAddress"] for node in nodes.values()}
        missing |= {name: f"host {name} has not joined Ray" for name, ip in self._hosts.items() if ip not in joined}
        self._missing = missing


class GatewayActor:
    def __init__(self, settings: Settings, secret: bytes, host_gateway: HostGateway) -> None:
        self._listening: Future[str] = Future()
        self._failure: Exception | None = None

        def run() -> None:
            try:
                host_gateway(settings, secret, _ControllerDirectory(), self._listening.set_result)
                self._failure = UnavailableError("it was told to stop, and the service did not")
            except Exception as error:
                self._failure = error

        threading.Thread(target=run, name="gateway", daemon=True).start()

    def report(self) -> str | None:
        if self._failure:
            raise self._failure
        return self._listening.result() if self._listening.done() else None


class _ControllerDirectory:
    def __init__(self) -> None:
        self._controller = ray.get_actor(NAME)

    def roster(self) -> Roster:
        return self._call(self._controller.report, 5)  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._call(self._controller.stop, 60)

    def contexts(self, call: Callable[[ContextStore], Result]) -> Result:
        answer: Result = self._call(self._controller.contexts, 30, call)
        if isinstance(answer, KvrelayError):
            raise answer
        return answer

    def _call(self, remote: Any, timeout_s: float, *args: object) -> Any:
        try:
            return ray.get(remote.remote(*args), timeout=timeout_s)
        except ray.exceptions.RayError as error:
            raise UnavailableError("the controller on Ray's head node does not answer") from error


def _create_on_node(kind: type, name: str, node: str, *arguments: object) -> Any:
    actor: Any = ray.remote(kind)
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return actor.options(
        name=name, get_if_exists=True, lifetime="detached", max_restarts=-1, num_cpus=0, scheduling_strategy=strategy
    ).remote(*arguments)


def _find_actor(name: str) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name)
    return None


def _listed_hosts() -> dict[str, str]:
    """Return the IP address of each worker host in the cluster file, if `ray up` started this cluster."""
    path = Path(RAY_BOOTSTRAP_CONFIG).expanduser()
    config = (yaml.safe_load(path.read_bytes()) or {}) if path.exists() else {}
    hosts = {}
    for name in config.get("provider", {}).get("worker_ips", []):
        hosts[name] = name
        with contextlib.suppress(OSError):
            hosts[name] = socket.gethostbyname(name)
    return hosts
