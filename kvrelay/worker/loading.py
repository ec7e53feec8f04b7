"""Builds a worker's engine from the settings and its share of the machine."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch

from kvrelay.cache.files import size_on_disk
from kvrelay.cache.tiers import DiskTier, HostTier, Tier
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.leader import LeaderDecoder
from kvrelay.engine.cores import OWN_CORES, Cores
from kvrelay.engine.engine import Engine
from kvrelay.errors import ModelError, SetupError
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.shared_memory import CAN_SHARE, charged_bytes
from kvrelay.kernels.shared_weights import SharedWeights
from kvrelay.models.config import read_spec
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.models.model import Model
from kvrelay.models.options import ModelOptions
from kvrelay.models.precision import check_dtype, suits_auto
from kvrelay.models.reading import DEFAULT_READING, ProgressWatcher, Reading
from kvrelay.models.select import load_model, select_spec
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.settings import Settings
from kvrelay.transport.agent import identity_of
from kvrelay.worker.gpu_memory import kept_from_adapters
from kvrelay.worker.pool_sizes import PoolSizes, pool_sizes
from kvrelay.worker.resources import ResourceShare


def load_engine(
    name: str,
    settings: Settings,
    share: ResourceShare,
    followers: Followers | None = None,
    spec: ModelSpec | None = None,
    shared_weights: SharedWeights | None = None,
    cores: Cores = OWN_CORES,
    on_progress: ProgressWatcher | None = None,
) -> Engine:
    followers = followers or Followers()
    _check_devices(share, 1 + len(followers))
    tiers, trusted = open_tiers(name, settings), settings.trust_remote_code
    folder, followers_loaded = locate(settings.model, settings.revision, code=trusted), followers.load()
    reading = Reading(0, followers.gathering.gather, on_progress, _digest_folder(settings))
    is_tuned = isinstance(spec or select_spec(folder, trusted), ModelSpec)
    kernels = partial(_kernels, settings, share, folder, shared_weights, reading=reading, is_tuned=is_tuned)
    if followers:
        model: Model = LeaderDecoder(folder, kernels(None), ModelOptions.of(settings), followers, spec, reading)
    else:
        model = load_model(folder, kernels, ModelOptions.of(settings), trusted, spec, reading)
    if tiers and model.immovable:
        raise SetupError(f"{tiers[0].name}_cache cannot keep this model's state, since {model.immovable}; leave it out")
    draft_model = _load_draft_model(settings.draft_model, settings, share) if settings.draft_model else None
    step_bytes = kept_from_adapters(model)
    sizes = _pool_sizes(model, settings, share, draft_model)
    for rank, other in enumerate(followers_loaded(), 1):
        if difference := identity_of(model).difference(other.identity):
            raise SetupError(f"ranks 0 and {rank} do not have the same model: {difference}")
        if other.device != share.device:
            raise SetupError(f"rank 0 is on {share.device}, and rank {rank} on {other.device}; set --device")
        if other.replayable != model.replayable:
            raise SetupError(f"only one of ranks 0 and {rank} can run Triton; see its log, or use --kernels reference")
        sizes = sizes.at_most(other.pool_tokens)
    engine = Engine(
        model,
        sizes.tokens,
        tpot_s=settings.tpot_slo,
        tiers=tiers,
        snapshot_slots=sizes.snapshot_slots,
        window_tokens=sizes.window_tokens,
        cores=cores,
        speculates=settings.speculation == "auto",
        draft_model=draft_model,
        step_bytes=step_bytes,
    )
    for tier in tiers:
        if tier.tree.capacity < (least := size_on_disk(engine.storage.smallest_block_bytes)):
            raise SetupError(
                f"{tier.name}_cache is {tier.tree.capacity} bytes, and one block takes {least}; add a unit, as in 8GiB"
            )
    return engine


def load_shard(
    settings: Settings,
    share: ResourceShare,
    ranks: TensorParallelGroup,
    spec: ModelSpec | None = None,
    shared_weights: SharedWeights | None = None,
    reading: Reading = DEFAULT_READING,
) -> tuple[Decoder, int]:
    """Return a follower's shard of the model, and the tokens that it has room for. Only the leader has tiers."""
    folder = locate(settings.model, settings.revision)
    reading = replace(reading, digest_folder=_digest_folder(settings))
    kernels = _kernels(settings, share, folder, shared_weights, None, reading)
    model = Decoder(folder, kernels, ModelOptions.of(settings), ranks=ranks, spec=spec, reading=reading)
    return model, _pool_sizes(model, settings.model_copy(update={"host_cache": 0}), share).tokens


def open_tiers(name: str, settings: Settings) -> list[Tier]:
    tiers: list[Tier] = [HostTier(settings.host_cache)] if settings.host_cache else []
    if settings.disk_cache:
        tiers.append(DiskTier(settings.state_folder / "cache" / name, settings.disk_cache))
    return tiers


def shares_pool(settings: Settings, share: ResourceShare) -> bool:
    """A transport that is named, required or limited carries the KV cache even between two workers on one host."""
    return (
        share.has_neighbours
        and settings.transport == "auto"
        and not (settings.require_transport or settings.link_limit)
    )


def spare_bytes(settings: Settings, share: ResourceShare, engine: Engine | None = None) -> int:
    """Return the device's free memory. What the host cache and the slots have yet to fill does not count as free."""
    if share.device == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return int(min(free, int(total * share.gpu_fraction) - torch.cuda.memory_reserved()))
    spare = _host_spare(share) - settings.host_cache
    if engine:
        spare += sum(tier.tree.size for tier in engine.tiers if tier.name == "host") - engine.untouched_slot_bytes
    return spare


def _host_spare(share: ResourceShare) -> int:
    resident: int = psutil.Process().memory_info().rss
    return share.memory_bytes - (charged_bytes(resident) if CAN_SHARE else resident)


def _digest_folder(settings: Settings) -> Path:
    return settings.state_folder / "digests"


def _check_devices(share: ResourceShare, degree: int) -> None:
    if share.device == "cuda" and not share.gpu_fraction:
        raise SetupError("device is cuda, but Ray finds no GPU; use --device cpu")
    if share.device == "cuda" and degree > 1 and share.gpu_fraction < 1:
        raise SetupError("tensor parallelism needs a GPU for each rank of every worker, and Ray finds fewer")


def _kernels(
    settings: Settings,
    share: ResourceShare,
    folder: Path,
    shared_weights: SharedWeights | None,
    name: str | None,
    reading: Reading = DEFAULT_READING,
    is_tuned: bool = True,
) -> Kernels:
    check_dtype(folder, settings.dtype)
    keeps_values = partial(suits_auto, folder, reading=reading, is_tuned=is_tuned)
    kernels = select_kernels(share.device, settings.dtype, name or settings.kernels, keeps_values)
    kernels.shared_weights, kernels.shares_pool = shared_weights, shares_pool(settings, share)
    return kernels


def _load_draft_model(name: str, settings: Settings, share: ResourceShare) -> Decoder:
    """Only the leader of a tensor-parallel worker has the draft model, and it has all of it."""
    try:
        folder = locate(name)
        spec = read_spec(folder)
        if spec.is_recurrent:
            raise ModelError("a draft model cannot have recurrent layers, whose state cannot be rolled back")
        options = ModelOptions(quantization=None if spec.quantization else settings.quantization)
        return Decoder(folder, _kernels(settings, share, folder, None, None), options, spec=spec)
    except ModelError as error:
        raise ModelError(f"--draft-model: {error}") from error


def _pool_sizes(model: Model, settings: Settings, share: ResourceShare, draft_model: Model | None = None) -> PoolSizes:
    if settings.host_cache > max(host_spare := _host_spare(share), 0):
        raise SetupError(
            f"host_cache is {settings.host_cache >> 20} MiB, and each worker has "
            f"{max(host_spare, 0) >> 20} MiB of host memory to spare"
        )
    return pool_sizes(model, settings, spare_bytes(settings, share), draft_model)
