"""The messages of a link. The receiver, which needs KV cache, connects to the source and asks for it."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay.cache.keys import Encoding, Form

Count = Annotated[int, Meta(ge=0)]
Timestamp = Annotated[float, Meta(ge=-1e10, le=1e10)]  # An infinity or a NaN would corrupt the measured rate.

CUDA_HANDLE_BYTES = 64
MAX_PIECE_BYTES = 8 << 20
MAX_PAYLOAD_BYTES = 2 * MAX_PIECE_BYTES - 64
"""Encoding can enlarge a piece. With its stamp, a payload must fit the power of two that pinned memory rounds to."""
MAX_DIRECT_PIECE_BYTES = 32 << 20
"""A piece that goes from pool to pool needs no buffer, and all of its messages are in flight at once."""
SNAPSHOT_PART_BYTES = 1 << 20
"""One layer of a snapshot may be larger than a piece, so both ends treat each part of this size as a layer."""


class Identity(Struct, frozen=True):
    """What two workers must have in common to use each other's KV cache."""

    version: str
    dtype: str
    config: str
    weights: str
    """This is empty, and is not compared, after a weight update. Each job then names the weights that it needs."""
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    """The hash in `config` covers this and `quantization` too. They are here so that a refusal can name the setting."""

    def without_weights(self) -> "Identity":
        return replace(self, weights="")

    def difference(self, other: "Identity") -> str | None:
        for name in ("version", "quantization", "kv_cache_dtype", "dtype", "config", "weights"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs and (name != "weights" or (mine and theirs)):
                shown = 16 if name in ("config", "weights") else 80
                return f"they differ in {name} ({mine or 'none':.{shown}} and {theirs or 'none':.{shown}})"
        return None


class Peer(Struct, frozen=True):
    """The address at which a worker accepts links. The random `boot_id` tells a restarted worker from the old one."""

    worker: str
    boot_id: str
    host: str
    port: int
    followers: tuple["Peer", ...] = ()
    """The addresses of the worker's tensor-parallel ranks from 1 on, in order."""


class CheckpointManifest(Struct, frozen=True):
    """A checkpoint that a peer has published, with the size of each of its files."""

    peer: Peer
    name: str
    sizes: list[int]


class HeadSlice(Struct, frozen=True, array_like=True):
    """Slice number `index` of a rank's KV heads, when they are cut into `count` equal slices."""

    index: Count
    count: Annotated[int, Meta(ge=1)]

    def block_indices(self, blocks: Sequence[int]) -> Sequence[int]:
        """Return the indices in `PageStore.cut(count)` at which these blocks have this slice."""
        return blocks if self.count == 1 else [block * self.count + self.index for block in blocks]


ALL_HEADS = HeadSlice(0, 1)


class SharedPool(Struct, frozen=True, tag=True):
    """A pool in shared host memory. Its layers, of these sizes, lie end to end."""

    layer_bytes: list[Count]
    name: str
    pid: Count
    descriptor: Count


class CudaPool(Struct, frozen=True, tag=True):
    """A pool on a GPU. Its layers lie end to end, from `offset` in the allocation that the CUDA IPC handle names."""

    layer_bytes: list[Count]
    handle: Annotated[bytes, Meta(min_length=CUDA_HANDLE_BYTES, max_length=CUDA_HANDLE_BYTES)]
    offset: Count


PoolHandle = SharedPool | CudaPool
MAPPED_TRANSPORTS = (SHARED_MEMORY, CUDA_IPC) = ("shm", "cuda-ipc")


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    boot_id: str
    """The boot id of the source that the receiver means to reach."""
    identity: Identity
    ucx_address: bytes | None
    ucx_tag: Count
    staged: bool = False
    """Whether the source must stage payloads in host memory, because UCX fails or is slower with GPU memory."""
    maps_pool: bool = False
    """Whether the receiver is on the source's host, and would map its pool."""


class Fetch(Message, frozen=True):
    """Asks for every layer of an offer's tokens `start` to `end - 1`. `start` must be the first token of a block."""

    number: int
    offer: str
    form: Form
    start: Count
    end: Count
    encoding: Encoding
    piece_bytes: Annotated[int, Meta(gt=0, le=MAX_DIRECT_PIECE_BYTES)]
    """The piece size that suits this link, before encoding. A packed piece also stays within MAX_PIECE_BYTES."""
    heads: HeadSlice = ALL_HEADS
    mapped: bool = False
    """Whether the receiver has mapped the source's pool. The source then answers with `Located` and no pieces."""
    run_starts: list[Count] = []
    """With these, the source may send the blocks unpacked. The receiver's consecutive blocks start at each index."""


class Copied(Message, frozen=True):
    """The receiver has copied the `Located` blocks. The source answers `Intact`, or else `Abandoned`."""

    number: int


class Probe(Message, frozen=True):
    """Asks for a payload of `size` bytes, which the receiver times."""

    number: int
    size: Count


class ReadFile(Message, frozen=True):
    """Asks for a range of bytes of a file that the source has published."""

    number: int
    file: str
    start: Count
    size: Annotated[int, Meta(gt=0, le=MAX_PIECE_BYTES)]


class Withdraw(Message, frozen=True):
    number: int


class Welcome(Message, frozen=True):
    ucx_address: bytes | None
    pools: dict[Form, PoolHandle] | str | None = None
    """The source answers `Hello.maps_pool` with its pools' handles, or with the reason why they cannot be mapped."""


class Refusal(Message, frozen=True):
    reason: str


class Piece(Message, frozen=True):
    """Announces a payload: a probe's or a file's bytes, or a fetch's next layers in `PageStore.read`'s layout."""

    number: int
    layers: Count
    size: Count
    ready_at: Timestamp
    """When the payload was ready, on the source's clock. It lets the receiver tell a slow link from an idle source."""
    messages: list[Annotated[int, Meta(gt=0, le=MAX_PIECE_BYTES)]] = []
    """An unpacked piece comes as messages of these sizes, one for each layer of each run. `Intact` follows the last."""


class Located(Message, frozen=True):
    """Tells the receiver to copy a fetch from these blocks of the mapped pool, in which every layer is written."""

    number: int
    blocks: list[Count]
    ready_at: Timestamp


class Intact(Message, frozen=True):
    """The source held a fetch's blocks until after they were read, so no other sequence can have written them."""

    number: int


class Abandoned(Message, frozen=True):
    """Tells the receiver that the source cannot send the rest of a fetch or file read."""

    number: int
    reason: str


FromReceiver = Hello | Fetch | Copied | Probe | ReadFile | Withdraw
FromSource = Welcome | Refusal | Piece | Located | Intact | Abandoned
