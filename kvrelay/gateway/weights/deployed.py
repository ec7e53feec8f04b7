"""Records a detached service's current weight update on the head node, so that it survives a restart.

The record only names the version. The version's files are on the workers' disks.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kvrelay.errors import UnavailableError
from kvrelay.gateway.contexts.schema import transaction
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Directory, Result, Roster
from kvrelay.protocol.messages import WeightsRelease, short_version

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


def recorded_update(store: ContextStore, first_version: str) -> WeightsRelease:
    with transaction(store.path, writing=False) as database:
        query = "SELECT number, version FROM updates WHERE first_version = ?"
        return WeightsRelease(*database.execute(query, (first_version,)).fetchone() or (0, first_version))


class ResumingDirectory:
    """Wraps a directory so that every worker reports at least the recorded release, and none serves older weights."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._recorded: WeightsRelease | None = None

    def roster(self) -> Roster:
        roster = self._directory.roster()
        if not roster.workers:
            return roster
        if self._recorded is None:
            first_version = roster.workers[0].identity.weights
            try:
                self._recorded = self._directory.contexts(partial(recorded_update, first_version=first_version))
            except UnavailableError as error:
                return Roster((), {"weights": f"it is not known whether an update is in force: {error}"})
            if self._recorded.number:
                log.warning("Going on with the updated weights %s", short_version(self._recorded.version))
        recorded = self._recorded
        workers = (replace(w, release=recorded) if recorded.supersedes(w.release) else w for w in roster.workers)
        return replace(roster, workers=tuple(workers))

    def stop(self) -> None:
        self._directory.stop()

    def contexts(self, call: Callable[[ContextStore], Result]) -> Result:
        return self._directory.contexts(call)
