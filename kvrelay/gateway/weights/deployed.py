"""Records a detached service's current weight update and adapters on the head node, so that they survive a restart.

The records only name the versions. The versions' files are on the workers' disks.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec

from kvrelay.errors import UnavailableError
from kvrelay.gateway.contexts.schema import transaction
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Directory, Result, Roster
from kvrelay.protocol.adapters import NO_ADAPTERS, AdapterRelease
from kvrelay.protocol.messages import WeightsRelease, WorkerInfo, short_version

log = logging.getLogger(__name__)


def record_update(store: ContextStore, first_version: str, release: WeightsRelease) -> None:
    """Record a release under the version that the service started with. Services on other weights ignore it."""
    with transaction(store.path, creating=True) as database:
        database.execute(
            """INSERT INTO updates VALUES (?, ?, ?) ON CONFLICT (first_version) DO UPDATE
            SET number = excluded.number, version = excluded.version
            WHERE (excluded.number, excluded.version) > (number, version)""",
            (first_version, release.number, release.version),
        )


def record_adapters(store: ContextStore, first_version: str, release: AdapterRelease) -> None:
    with transaction(store.path, creating=True) as database:
        database.execute(
            """INSERT INTO adapters VALUES (?, ?, ?) ON CONFLICT (first_version) DO UPDATE
            SET number = excluded.number, release = excluded.release WHERE excluded.number > number""",
            (first_version, release.number, msgspec.json.encode(release).decode()),
        )


def recorded_releases(store: ContextStore, first_version: str) -> tuple[WeightsRelease, AdapterRelease]:
    with transaction(store.path, writing=False) as database:
        query = "SELECT number, version FROM updates WHERE first_version = ?"
        weights = WeightsRelease(*database.execute(query, (first_version,)).fetchone() or (0, first_version))
        row = database.execute("SELECT release FROM adapters WHERE first_version = ?", (first_version,)).fetchone()
        return weights, msgspec.json.decode(row[0], type=AdapterRelease) if row else NO_ADAPTERS


class ResumingDirectory:
    """Wraps a directory so that every worker reports at least the recorded releases, and none serves older weights."""

    def __init__(self, directory: Directory, takes_adapters: bool) -> None:
        """Without `takes_adapters`, the recorded adapters are left for a later service."""
        self._directory = directory
        self._takes_adapters = takes_adapters
        self._recorded: tuple[WeightsRelease, AdapterRelease] | None = None

    def roster(self) -> Roster:
        roster = self._directory.roster()
        if not roster.workers:
            return roster
        if self._recorded is None:
            first_version = roster.workers[0].identity.weights
            try:
                weights, adapters = self._directory.contexts(partial(recorded_releases, first_version=first_version))
            except UnavailableError as error:
                return Roster((), {"weights": f"it is not known whether an update is in force: {error}"})
            self._recorded = weights, adapters if self._takes_adapters else NO_ADAPTERS
            if weights.number:
                log.warning("Going on with the updated weights %s", short_version(weights.version))
        return replace(roster, workers=tuple(_with_releases(worker, *self._recorded) for worker in roster.workers))

    def stop(self) -> None:
        self._directory.stop()

    def contexts(self, call: Callable[[ContextStore], Result]) -> Result:
        return self._directory.contexts(call)


def _with_releases(worker: WorkerInfo, weights: WeightsRelease, adapters: AdapterRelease) -> WorkerInfo:
    release = weights if weights.supersedes(worker.release) else worker.release
    return replace(worker, release=release, adapters=max(adapters, worker.adapters))
