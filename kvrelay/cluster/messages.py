"""What a gateway and a worker say to each other, on a channel that goes around Ray."""

from dataclasses import dataclass

from msgspec import Struct

from kvrelay.engine.job import Failed, Job, Offered, Reserved, Restored, Token
from kvrelay.results import LinkStatus, Role
from kvrelay.transport.wire import Identity, Peer


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker says of itself once it is ready."""

    role: Role
    peer: Peer
    control_port: int
    identity: Identity
    pid: int
    device: str
    kernels: str
    cores: tuple[int, ...]
    blocks: int

    @property
    def id(self) -> str:
        return self.peer.worker


class Command(Struct, frozen=True, tag=True, array_like=True):
    pass


class Attach(Command, frozen=True):
    """A gateway's first word. It learnt the boot id through Ray."""

    boot_id: str


class Generate(Command, frozen=True):
    job: Job


class Reserve(Command, frozen=True):
    job: Job


class Prefill(Command, frozen=True):
    job: Job


class Restore(Command, frozen=True):
    job: str
    source: Peer


class Resume(Command, frozen=True):
    job: str
    sampled: list[int]


class Forget(Command, frozen=True):
    """Ends a job if it has not ended. Every job gets one."""

    job: str


class Inspect(Command, frozen=True):
    """Asks for an Inspection, after linking to the peers in `link_to`."""

    query: str
    link_to: list[Peer]


class Inspection(Struct, frozen=True, tag=True, array_like=True):
    query: str
    requests: int
    blocks_held: int
    blocks_cached: int
    links: list[LinkStatus]
    link_problems: list[str]


ToWorker = Attach | Generate | Reserve | Prefill | Restore | Resume | Forget | Inspect
FromWorker = Reserved | Offered | Restored | Token | Failed | Inspection
