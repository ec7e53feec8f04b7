"""Writes model folders with random weights and a generated tokenizer, since the check downloads nothing."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvrelay.bench.gpu.random_models import ModelConfig, RandomTensors


def write_checkpoint(config: ModelConfig, folder: Path, device: torch.device) -> None:
    write_without_weights(config, folder)
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    source = RandomTensors(device)
    tensors = {name: source.read(name, tuple(tensor.shape)).cpu() for name, tensor in meta_model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_without_weights(config: ModelConfig, folder: Path) -> None:
    """The tokenizer has a token for each byte, and a numbered word for each other id of the vocabulary."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary += [f"Ġw{token}" for token in range(len(vocabulary), int(str(config["vocab_size"])))]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
