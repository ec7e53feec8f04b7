"""Reads an adapter's tensors, checks them against the model, and cuts out one rank's shard for the kernels."""

import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.lora import Adapter, LowRank
from kvrelay.kernels.memory import release_freed_memory
from kvrelay.models.checkpoint import unwrapped
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import ADAPTER_FILE
from kvrelay.models.lora.config import LoraConfig, read_lora_config
from kvrelay.models.lora.files import CONFIG_FILE, VERSION_PREFIX, adapter_files
from kvrelay.models.model import Model
from kvrelay.models.sites import LoraSite, module_name

PEFT_PREFIX = "base_model.model."
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.[^.]+)?\.weight")
"""A `state_dict` that was saved without peft's help has the adapter's name before `weight`."""
NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|vision_model|multi_modal_projector)\.")
"""A multimodal checkpoint serves only its text, which never passes through these modules."""
UNSUPPORTED_MODULES = {
    r"(^|\.)(embed_tokens|embed_in|wte|wpe)(\.|$)": "the embedding",
    r"(^|\.)(lm_head|embed_out)(\.|$)": "the LM head",
    r"\.(experts|shared_expert\w*|router|gate)(\.|$)": "experts or their router",
}


class Update(NamedTuple):
    """One module's tensors as they are stored. peft adds `scaling * x @ a.T @ b.T` to the module's output."""

    a: Tensor
    b: Tensor
    scaling: float


class PeftAdapter:
    """The content of a folder that peft saved."""

    def __init__(self, folder: Path) -> None:
        adapter_files(folder)
        self._config = read_lora_config(folder)
        self._updates = _pair_factors(_read_tensors(folder / ADAPTER_FILE), self._config)
        self.version = VERSION_PREFIX + _digest(self._updates)
        """This covers all that changes the model's output, and nothing else. It enters cache keys."""

    def for_model(self, model: Model) -> Adapter:
        """Return the shard of the model's own rank, on its device."""
        if not isinstance(model, Decoder):
            raise ModelError("LoRA adapters need the tuned back end")
        sites = {module: _site_of(module, update, model) for module, update in self._updates.items()}
        self._check_targets(model)
        by_site = defaultdict(list)
        for module, site in sites.items():
            by_site[site.site].append(_shard(module, self._updates[module], site, model))
        if len({(site.site, site.first_output) for site in sites.values()}) < len(sites):
            raise ModelError("the adapter has one module under two names")
        updates = {site: tuple(sorted(parts, key=lambda part: part.first_output)) for site, parts in by_site.items()}
        return model.kernels.adapter(updates)

    def _check_targets(self, model: Decoder) -> None:
        """The tensors must be those that the config selects in this model. That also finds a wrong number of layers."""
        if self._config.target_modules is None:
            return
        for module in self._updates:
            if not self._config.targets(module):
                raise ModelError(f"the adapter has tensors for {module}, which {CONFIG_FILE} does not target")
        first = next(iter(self._updates))
        prefix = first.removesuffix(module_name(model.spec, first))
        for module in (prefix + name for name in model.lora_sites):
            if self._config.targets(module) and module not in self._updates:
                raise ModelError(
                    f"the adapter has no tensors for {module}, which {CONFIG_FILE} targets; it is incomplete, or "
                    f"for another base model than this one of {len(model.spec.layers)} layers"
                )


def read_adapter(folder: Path, model: Model) -> tuple[str, Adapter]:
    """Return the adapter's version, and the shard of the model's own rank."""
    read = PeftAdapter(folder)
    version, shard = read.version, read.for_model(model)
    del read
    release_freed_memory()  # The freed copies are larger than the shard, and would count against the next load.
    return version, shard


def _read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        stored = load_file(file)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error
    return {name: tensor for name, tensor in stored.items() if not NOT_FOR_TEXT.search(name)}


def _pair_factors(tensors: Mapping[str, Tensor], config: LoraConfig) -> dict[str, Update]:
    """Return the updates by the full name that each module had in peft, in the order of those names."""
    factors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        _refuse_unsupported_module(name)
        if not (match := FACTOR.fullmatch(unwrapped(name).removeprefix(PEFT_PREFIX))):
            raise ModelError(f"{ADAPTER_FILE} has the tensor {name:.200}, and only lora_A and lora_B are supported")
        if match["factor"] in factors[match["module"]]:
            raise ModelError(f"{ADAPTER_FILE} has several adapters for {match['module']}; save one at a time")
        if tensor.ndim != 2 or not tensor.is_floating_point():
            raise ModelError(f"{name} should be a matrix of floats, not {tensor.dtype} of shape {tuple(tensor.shape)}")
        if not tensor.float().isfinite().all():
            raise ModelError(f"{name} has a NaN or an infinity")
        factors[match["module"]][match["factor"]] = tensor
    if not factors:
        raise ModelError(f"{ADAPTER_FILE} has no tensors for the language model")
    return {module: _update(module, factors[module], config) for module in sorted(factors)}


def _refuse_unsupported_module(name: str) -> None:
    for pattern, part in UNSUPPORTED_MODULES.items():
        if re.search(pattern, name):
            raise ModelError(
                f"the adapter changes {part} ({name:.200}), which is not supported; "
                "merge the adapter into the model, and serve that"
            )


def _update(module: str, factors: Mapping[str, Tensor], config: LoraConfig) -> Update:
    if missing := {"A", "B"} - factors.keys():
        raise ModelError(f"{ADAPTER_FILE} lacks lora_{missing.pop()} of {module}")
    a, b, rank = factors["A"], factors["B"], config.rank(module)
    if not a.shape[0] == b.shape[1] == rank:
        raise ModelError(
            f"{module} has lora_A of shape {tuple(a.shape)} and lora_B of shape {tuple(b.shape)}, "
            f"and r and rank_pattern in {CONFIG_FILE} give it the rank {rank}"
        )
    return Update(a, b, config.scaling(module))


def _digest(updates: Mapping[str, Update]) -> str:
    digest = sha256()
    for module, (a, b, scaling) in updates.items():
        digest.update(f"{module} {list(a.shape)} {list(b.shape)} {scaling.hex()}\0".encode())
        digest.update(a.float().numpy().tobytes() + b.float().numpy().tobytes())
    return digest.hexdigest()


def _site_of(module: str, update: Update, model: Decoder) -> LoraSite:
    site = model.lora_sites.get(module_name(model.spec, module))
    if site is None:
        kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in model.lora_sites))
        raise ModelError(
            f"the adapter changes {module}, so it is for another base model, or that module is not supported; "
            f"this {model.spec.family} model has {len(model.spec.layers)} layers, and takes adapters on {kinds}"
        )
    if (shape := (update.b.shape[0], update.a.shape[1])) != site.shape:
        raise ModelError(
            f"the adapter is for another base model: its {module} has shape {shape}, and this model's has {site.shape}"
        )
    return site


def _shard(module: str, update: Update, site: LoraSite, model: Decoder) -> LowRank:
    device, dtype = model.kernels.device, model.kernels.dtype
    a, b = update.a.float().to(dtype), (update.b.float() * update.scaling).to(dtype)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise ModelError(f"the values of {module} in the adapter, once scaled, are too large for {dtype}")
    # The copies keep neither the file nor the other ranks' parts in memory.
    a = a[:, site.inputs].to(device, copy=True).contiguous()
    b = b[site.outputs].to(device, copy=True).contiguous()
    return LowRank(a, b, site.first_output)
