"""Compares servers on a MoE, a windowed and a hybrid model with random weights: burst throughput, TTFT and TPOT.

`write` saves the models. `compare` starts a colocated kvrelay on one of them, which takes turns with other servers
that you have started on the same folder.
"""

import argparse
import asyncio
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.turns import ratio_with_range, take_turns
from kvrelay.bench.load.scenarios import LoadOptions, Scenario
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.models.hub import locate
from kvrelay.tables import print_table

MODELS: dict[str, dict[str, Any]] = {
    "moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    "windowed": {  # These are the layers of Gemma 3 1B.
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "intermediate_size": 6912,
        "sliding_window": 512,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
}
OWN = "kvrelay"


def write(arguments: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(SMALL_MODEL))
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    for name, shape in MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            **shape, **tokens, vocab_size=len(tokenizer), max_position_embeddings=8192, tie_word_embeddings=False
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # With the default embedding, attention's output would outweigh the token, and most rows would share experts.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        model.save_pretrained(arguments.folder / name)
        tokenizer.save_pretrained(arguments.folder / name)
        print(f"{arguments.folder / name}: {model.num_parameters() / 1e6:.0f}M parameters")


def compare(arguments: argparse.Namespace) -> None:
    burst, single = (
        Scenario(name, LoadOptions(prompt_tokens=arguments.prompt_tokens)).requests for name in ("burst", "single")
    )
    flags = ["--device=cpu", "--dtype=bfloat16", "--prefill=0", "--max-model-len=4096", ONE_TOKEN_A_STEP]
    with running_server(str(arguments.folder), flags) as server:
        urls = {OWN: server.url} | dict(peer.split("=", 1) for peer in arguments.peer)
        bursts, singles = (asyncio.run(take_turns(urls, requests, arguments.rounds)) for requests in (burst, single))
    tokens = sum(request.output_tokens for request in burst)
    rates = {name: [tokens / run.seconds for run in runs] for name, runs in bursts.items()}
    rows = []
    for name, runs in singles.items():
        ttft_s = median(run.results[0].ttft_s for run in runs)
        tpot_s = median(run.results[0].tpot_s or 0 for run in runs)
        lead = ratio_with_range(rates[OWN], rates[name])
        rows.append((name, f"{median(rates[name]):.1f}", lead, f"{1000 * ttft_s:.0f}", f"{1000 * tpot_s:.1f}"))
    print_table(("server", "burst, tokens/s", "kvrelay's, as a multiple", "TTFT, ms", "TPOT, ms"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    writing, comparing = commands.add_parser("write"), commands.add_parser("compare")
    writing.add_argument("folder", type=Path, help="each model gets a folder in this one")
    writing.set_defaults(run=write)
    comparing.add_argument("folder", type=Path, help="one model's folder")
    comparing.add_argument("--peer", action="append", default=[], metavar="NAME=URL", help="another server to time")
    comparing.add_argument("--prompt-tokens", type=int)
    comparing.add_argument("--rounds", type=int, default=3)
    comparing.set_defaults(run=compare)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
