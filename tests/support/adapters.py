"""Random LoRA adapters as peft saves them, and peft's own tokens."""

import copy
import json
import warnings
from contextlib import asynccontextmanager

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.clusters import local_cluster
from tests.support.engines import transformers_greedy


def save_adapter(model, folder, seed=0, **options):
    """The values are large enough to change the model's tokens."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    with warnings.catch_warnings(action="ignore"):  # peft says that it corrects fan_in_fan_out.
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.2)
        adapted.save_pretrained(folder)
    return folder


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).get_base_model().eval() if folder else model


def peft_tokens(model, folder, prompt, count):
    """With no folder, these are the base model's."""
    return transformers_greedy(with_adapter(model, folder), prompt, count)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """`edit` returns the new tensors."""
    path = folder / "adapter_model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@asynccontextmanager
async def cluster_with(folder, adapters, **options):
    async with local_cluster(folder, own_models=True, **options) as cluster:
        for name, path in adapters.items():
            await cluster.client.load_lora(name, path)
        yield cluster
