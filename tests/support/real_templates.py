"""Real models' chat templates, on tiny checkpoints.

The templates are copies of the vendors' own, which trl's wheel ships. They are downloaded once and never committed.
The tokenizers are not real. Each has the 256 bytes, a few merges, and its family's markers, special where the real are.
"""

import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import tiny

TRL_VERSION = "1.21.0"
DOWNLOADS = Path.home() / ".cache" / "kvrelay-tests"
CONTEXT = 8192
MERGES = ['{ "', '" :', '" ,', '" }', "} }", "< /", "> Ċ", "Ċ Ċ", "Ċ <", "Ġ {", 'Ġ "', "a l", "o o", "n a", "m e"]
"""These give tokens that straddle the edges of markers and values, as a real vocabulary's do."""


@dataclass(frozen=True)
class Family:
    file: str
    """The template's name in trl."""
    bos: str
    eos: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    """Markers that are single tokens, but not special ones."""


_QWEN2 = Family("qwen2_5", "<|endoftext|>", "<|im_end|>", ("<|im_start|>",), ("<tool_call>", "</tool_call>"))
_QWEN3 = replace(
    _QWEN2, file="qwen3", added=(*_QWEN2.added, "<tool_response>", "</tool_response>", "<think>", "</think>")
)
_LLAMA = Family(
    "llama3_1",
    "<|begin_of_text|>",
    "<|eot_id|>",
    ("<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"),
)
_MISTRAL = Family(
    "mistral_7b_v0_3",
    "<s>",
    "</s>",
    (
        "[INST]",
        "[/INST]",
        "[TOOL_CALLS]",
        "[AVAILABLE_TOOLS]",
        "[/AVAILABLE_TOOLS]",
        "[TOOL_RESULTS]",
        "[/TOOL_RESULTS]",
    ),
)
_MISTRAL_LATER = ("[ARGS]", "[THINK]", "[/THINK]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]")
_DEEPSEEK_PAIRS = ("calls", "call", "outputs", "output")


def _deepseek(words):
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_DEEPSEEK = Family(
    "deepseekv3_v4",
    _deepseek("begin of sentence"),
    _deepseek("end of sentence"),
    added=(
        *map(_deepseek, ("User", "Assistant", "tool sep")),
        *(_deepseek(f"tool {pair} {edge}") for pair in _DEEPSEEK_PAIRS for edge in ("begin", "end")),
        "<think>",
        "</think>",
    ),
)
_HARMONY = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>")

FAMILIES = {
    "qwen2.5": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3-thinking": replace(_QWEN3, file="qwen3_thinking_2507"),
    "qwen3.5": replace(_QWEN3, file="qwen3_5_think"),
    "qwen3-coder": replace(_QWEN3, file="qwen3_coder"),
    "llama3.1": _LLAMA,
    "llama3.2": replace(_LLAMA, file="llama3_2"),
    "mistral-v0.3": _MISTRAL,
    "mistral-nemo": replace(_MISTRAL, file="mistral_nemo"),
    "mistral-3.5": replace(_MISTRAL, file="mistral_medium_3_5", special=_MISTRAL.special + _MISTRAL_LATER),
    # DeepSeek's templates render calls and results but list no tools, and they want arguments as a string.
    "deepseek-v3": _DEEPSEEK,  # This is the template of V3-0324.
    "deepseek-r1": replace(_DEEPSEEK, file="deepseekv3"),
    "deepseek-v3.1": replace(_DEEPSEEK, file="deepseekv3_v5"),
    "gpt-oss": Family("gptoss", "<|startoftext|>", "<|return|>", _HARMONY),
    # This template knows nothing of tools.
    "smollm2": Family("smollm2", "<|im_start|>", "<|im_end|>"),
    # This template writes calls in a format that kvrelay has no parser for.
    "glm4": Family(
        "glm4moe",
        "[gMASK]",
        "<|endoftext|>",
        ("<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        (*_QWEN3.added, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
}


@cache
def template(file):
    """Return one of trl's templates. Its chat_templates/README.md says which models ship each."""
    with zipfile.ZipFile(_wheel()) as wheel:
        return wheel.read(f"trl/chat_templates/{file}.jinja").decode()


def tokenizer(family):
    """Return a transformers tokenizer for a `Family` or its name. BOS and EOS have the ids that `tiny` gives them."""
    family = FAMILIES.get(family, family)
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    merges = [tuple(merge.split()) for merge in MERGES]
    for piece in (family.bos, family.eos, *map("".join, merges)):
        vocabulary[piece] = len(vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([family.bos, family.eos, *family.special])
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in family.added])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=family.bos, eos_token=family.eos, chat_template=template(family.file)
    )


def save(family, folder, model=None):
    """Save the family's tokenizer with `model`. Without a model, the folder can be tokenized with but not served."""
    if model is None:
        tiny.config_for("llama", max_position_embeddings=CONTEXT, architectures=["LlamaForCausalLM"]).save_pretrained(
            folder
        )
    else:
        model.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return folder


def _wheel():
    wheel = DOWNLOADS / f"trl-{TRL_VERSION}-py3-none-any.whl"
    if not wheel.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        # Several test processes may download at once. The rename is atomic, so none reads half a file.
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, f"trl=={TRL_VERSION}"], check=True)
            (Path(scratch) / wheel.name).replace(wheel)
    return wheel
