"""An all-gather over the worker's own channels. The ranks use it while they load, before they have a process group."""

import threading
from collections import deque
from collections.abc import Callable

from kvrelay.distributed.messages import Contribution
from kvrelay.errors import SetupError


class Gathering:
    def __init__(self, rank: int, degree: int, publish: Callable[[Contribution], object]) -> None:
        """`publish` sends a contribution to the other ranks, from any thread."""
        self._rank = rank
        self._publish = publish
        self._received: dict[int, deque[Contribution]] = {other: deque() for other in range(degree) if other != rank}
        self._changed = threading.Condition()
        self._problem: str | None = None

    def gather(self, topic: str, own: bytes) -> list[bytes]:
        """Block until every rank has answered, and return the answers in the order of the ranks."""
        self._publish(Contribution(self._rank, topic, own))
        with self._changed:
            self._changed.wait_for(lambda: self._problem or all(self._received.values()))
            if not all(self._received.values()):
                raise SetupError(self._problem)
            others = [queue.popleft() for queue in self._received.values()]
        for other in others:
            if other.topic != topic:
                raise SetupError(
                    f"ranks {self._rank} and {other.rank} do not load the model alike: one asks about {topic}, "
                    f"and the other about {other.topic}; if their processors differ, set --dtype"
                )
        answers = [other.content for other in others]
        answers.insert(self._rank, own)
        return answers

    def receive(self, contribution: Contribution) -> None:
        with self._changed:
            if contribution.rank != self._rank:
                self._received[contribution.rank].append(contribution)
                self._changed.notify_all()

    def abort(self, problem: str) -> None:
        with self._changed:
            self._problem = self._problem or problem
            self._changed.notify_all()
