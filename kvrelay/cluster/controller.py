"""A service that outlives the command that started it: one detached actor keeps its workers and gateways up."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Concatenate

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.cluster.actor_monitor import ActorMonitor, kill_all
from kvrelay.cluster.stopping import StopRequest
from kvrelay.cluster.supervisor import WorkerSupervisor, live_nodes
from kvrelay.cluster.worker_group import free_place
from kvrelay.errors import KvrelayError, SetupError, UnavailableError
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Directory, P, Result, Roster
from kvrelay.settings import Settings
from kvrelay.transport.handshake import new_secret

NAME = "controller"
LAUNCHERS_CONFIG = "~/ray_bootstrap_config.yaml"
FIRST_GATEWAY_S = 300.0

HostGateway = Callable[[Settings, bytes, Directory, Callable[[str], None]], None]
"""Runs a gateway until it is stopped, and calls back with where it listens."""


def detach(settings: Settings, host_gateway: HostGateway, stop: StopRequest) -> str:
    """Start the service from this node, and give its first gateway's addresses. Workers may join later."""
    if _find(NAME):
        raise SetupError("kvrelay is already serving on this Ray cluster; `kvrelay stop --ray-address auto` ends it")
    here = ray.get_runtime_context().get_node_id()
    controller = _pinned(Controller, NAME, here, settings, new_secret(), host_gateway)
    try:
        deadline = time.monotonic() + FIRST_GATEWAY_S
        while not (addresses := _result(controller.first_gateway.remote())):
            stop.check()
            if time.monotonic() > deadline:
                raise SetupError(f"no gateway was listening after {FIRST_GATEWAY_S:g} s")
            time.sleep(0.2)
    except BaseException:
        stop_detached()
        raise
    return str(addresses)


def stop_detached() -> bool:
    """False if there was nothing to stop. It needs no help from the controller or a gateway."""
    found = bool(ray.util.list_named_actors())
    kill_all(filter(None, [_find(NAME)]))  # first, or it would replace the others
    names = ray.util.list_named_actors()
    kill_all(filter(None, map(_find, names)))
    for name in names:
        free_place(name)
    return found


class Controller:
    def __init__(self, settings: Settings, secret: bytes, host_gateway: HostGateway) -> None:
        logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s", level=logging.INFO)
        self._count = settings.gateways
        self._gateway_arguments = (settings, secret, host_gateway)
        self._home = ray.get_runtime_context().get_node_id()
        self._gateways: dict[str, ActorMonitor[str]] = {}
        self._hosts = _listed_hosts()
        self._missing: dict[str, str] = {}
        self._fleet = WorkerSupervisor(settings, secret, {})
        self._tend()
        self._fleet.start_reconciling(also=self._tend)

    def report(self) -> Roster:
        roster = self._fleet.roster()
        return Roster(roster.workers, roster.missing | self._missing)

    def contexts(self, method: Any, *args: object, **kwargs: object) -> object:
        """A refusal is returned, because Ray would wrap one that was raised."""
        try:
            return self._fleet.contexts(method, *args, **kwargs)
        except KvrelayError as error:
            return error

    def first_gateway(self) -> str | None:
        watch = self._gateways[self._home]
        if watch.problem:
            raise SetupError(watch.problem)
        return watch.report

    def stop(self) -> None:
        """The gateways and the controller follow the workers, once this call has been answered."""

        def finish() -> None:
            kill_all(watch.actor for watch in self._gateways.values())
            ray.kill(ray.get_actor(NAME))

        self._fleet.stop()
        threading.Timer(1.0, finish).start()

    def _tend(self) -> None:
        nodes = live_nodes()
        for node in self._gateways.keys() - nodes.keys():
            ray.kill(self._gateways.pop(node).actor)
        # This node first; then those that have one already, which matters after the controller's own restart.
        vacant = nodes.keys() - self._gateways.keys() if len(self._gateways) < self._count else set()
        for node in sorted(vacant, key=lambda node: (node != self._home, not _find(f"gateway-{node}"))):
            if len(self._gateways) < self._count:
                create = partial(_pinned, GatewayActor, f"gateway-{node}", node, *self._gateway_arguments)
                self._gateways[node] = ActorMonitor(f"the gateway on {nodes[node]['NodeManagerAddress']}", create)

        missing = {}
        for watch in self._gateways.values():
            watch.collect()
            watch.ask()
            if watch.report:
                watch.problem = None
            else:
                missing[watch.name] = f"{watch.name} is starting" + f"; last time, {watch.problem}" * bool(
                    watch.problem
                )
        if lacking := self._count - len(self._gateways):
            missing["gateways"] = f"{lacking} of {self._count} gateways have no node to run on"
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

    def contexts(
        self, method: Callable[Concatenate[ContextStore, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        answer: Result = self._call(self._controller.contexts, 30, method, *args, **kwargs)
        if isinstance(answer, KvrelayError):
            raise answer
        return answer

    def _call(self, remote: Any, timeout_s: float, /, *args: object, **kwargs: object) -> Any:
        try:
            return ray.get(remote.remote(*args, **kwargs), timeout=timeout_s)
        except ray.exceptions.RayError as error:
            raise UnavailableError("the controller on Ray's head node does not answer") from error


def _pinned(kind: type, name: str, node: str, *arguments: object) -> Any:
    actor: Any = ray.remote(kind)
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return actor.options(
        name=name, get_if_exists=True, lifetime="detached", max_restarts=-1, num_cpus=0, scheduling_strategy=place
    ).remote(*arguments)


def _find(name: str) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name)
    return None


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference, timeout=FIRST_GATEWAY_S)
    except ray.exceptions.RayError as error:
        raise SetupError(f"the service did not start: {getattr(error, 'cause', None) or error}") from error


def _listed_hosts() -> dict[str, str]:
    """The addresses of the hosts that `ray up` was given by name, if it started this cluster."""
    path = Path(LAUNCHERS_CONFIG).expanduser()
    config = yaml.safe_load(path.read_bytes()) or {} if path.exists() else {}
    hosts = {}
    for name in config.get("provider", {}).get("worker_ips", []):
        hosts[name] = name
        with contextlib.suppress(OSError):
            hosts[name] = socket.gethostbyname(name)
    return hosts
