"""Loads a transformers model strictly, and calls it through one signature whatever its family."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from kvrelay.errors import ModelError
from kvrelay.kernels.interface import Kernels
from kvrelay.models.checkpoint import WRAPPER_PREFIXES, Checkpoint
from kvrelay.models.general.config import GeneralSpec
from kvrelay.models.model import SCORED_AT_ONCE
from kvrelay.models.weights import OTHER_HEADS

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class WantedLogits(NamedTuple):
    positions: range
    on_logits: Callable[[int, Tensor], None]
    """This gets a position, and the float32 logits of at most SCORED_AT_ONCE positions from that one on."""


class TransformersModel:
    def __init__(
        self, folder: Path, spec: GeneralSpec, kernels: Kernels, like: "TransformersModel | None" = None
    ) -> None:
        """Load the folder. With `like`, reuse that model's class, so that the folder needs only tensors."""
        self._module: Any = _load(folder, spec, kernels, like._module if like else None)
        self._device = kernels.device
        self._arguments = inspect.signature(self._module.forward).parameters.keys()
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in self._arguments), None)
        self.config = self._module.config
        self.digest = self._digest()

    def run(
        self,
        tokens: Sequence[int],
        start: int = 0,
        cache: Any = None,
        use_cache: bool = True,
        wanted: WantedLogits | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the next-token logits and, with `use_cache`, the updated cache."""
        if wanted is None:
            logits, cache = self._call(tokens, start, cache, use_cache)
            return logits[-1].float(), cache

        head_inputs: list[Tensor] = []

        def keep_last_row(hidden: Tensor) -> Tensor:
            if len(tokens) == 1 or hidden.shape[:-1] != (1, len(tokens)):
                return hidden
            head_inputs.append(hidden)
            return hidden[:, -1:]

        with self._replacing_head_input(keep_last_row):
            logits, cache = self._call(tokens, start, cache, use_cache, logits_to_keep=0)
        rows = range(max(wanted.positions.start - start, 0), min(wanted.positions.stop - start, len(tokens)))
        for first in rows[::SCORED_AT_ONCE]:
            part = slice(first, min(first + SCORED_AT_ONCE, rows.stop))
            # If no input was kept, the call has given every row's logits.
            part_logits = self._head_logits(head_inputs[0][:, part]) if head_inputs else logits[part]
            wanted.on_logits(start + first, part_logits.float())
        return logits[-1].float(), cache

    def _head_logits(self, hidden: Tensor) -> Tensor:
        """Many families scale or cap logits after the LM head. So run a dummy token, and give the head `hidden`."""
        with self._replacing_head_input(lambda _: hidden):
            return self._call([0], 0, None, use_cache=False)[0]

    @contextmanager
    def _replacing_head_input(self, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Replace the LM head's input in this thread's calls."""
        thread = threading.get_ident()

        def hook(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return (replace(inputs[0]), *inputs[1:]) if inputs and threading.get_ident() == thread else inputs

        head = self._module.get_output_embeddings()
        with nullcontext() if head is None else head.register_forward_pre_hook(hook):
            yield

    def _call(
        self, tokens: Sequence[int], start: int, cache: Any, use_cache: bool, logits_to_keep: int = 1
    ) -> tuple[Tensor, Any]:
        candidates = {
            "position_ids": torch.arange(start, start + len(tokens), device=self._device)[None],
            "logits_to_keep": logits_to_keep,
            "use_cache": use_cache,
            self._cache_argument: cache,
        }
        arguments = {name: value for name, value in candidates.items() if name in self._arguments}
        output = self._module(input_ids=torch.tensor([tokens], device=self._device), **arguments)
        return output.logits[0], output.get(self._cache_argument)

    def _digest(self) -> str:
        digest = sha256()
        for name, tensor in sorted(self._module.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _load(folder: Path, spec: GeneralSpec, kernels: Kernels, like: Any) -> Any:
    Checkpoint(folder, prefix="").refuse_quantized()  # This also reports a missing or damaged file by name.
    transformers_logging.disable_progress_bar()
    options = {"dtype": kernels.dtype, "trust_remote_code": spec.trusts_code, "use_safetensors": True}
    options["generation_config"] = GenerationConfig()  # kvrelay samples by itself, so the folder's is not read.
    options["key_mapping"] = dict.fromkeys(WRAPPER_PREFIXES, "")
    loader: Any = AutoModelForCausalLM if like is None else type(like)
    try:
        module, loading_info = loader.from_pretrained(folder, config=spec.config, output_loading_info=True, **options)
    except Exception as error:
        raise ModelError(f"transformers cannot load {folder}: {type(error).__name__}: {error}") from error
    # transformers would initialize missing tensors at random, and silently drop unexpected ones.
    if missing := sorted(loading_info["missing_keys"]):
        raise ModelError(f"the checkpoint in {folder} lacks the tensor {missing[0]}")
    if extra := sorted(name for name in loading_info["unexpected_keys"] if not OTHER_HEADS.fullmatch(name)):
        raise ModelError(f"the checkpoint has {len(extra)} tensors that its config has no use for, such as {extra[0]}")
    with kernels.loading(folder):
        for tensor in (*module.parameters(), *module.buffers()):
            # Always copy, since a view of the file would change under a running model if the file were overwritten.
            tensor.data = kernels.keep(tensor.data.to(kernels.device, copy=True))
    return module.eval().requires_grad_(False)
