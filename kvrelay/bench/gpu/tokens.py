"""The stage that compares the engine's greedy tokens with transformers' logits."""

import asyncio
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from kvrelay.bench.gpu.checkpoints import write_checkpoint
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.errors import KvrelayError
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.job import Failed, Job, JobEvent, Sampling, Token

ROUNDING_ERRORS = 8
"""A chosen token's logit may trail the best by this many times the rms error of transformers in the same dtype."""
MIN_TOLERANCE = 1e-3


class TransformersChecker:
    """Checks greedy answers with transformers in float32.

    Rounding may flip a near tie, after which two right answers differ throughout. So transformers is given the
    answer's own tokens, and each must be its first choice at that position, or within rounding of it.
    """

    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self._device = device
        self._models = [_load(folder, device, each) for each in (torch.float32, dtype)]

    @torch.inference_mode()
    def figures(self, prompt: Sequence[int], answer: Sequence[int]) -> dict[str, float]:
        ids = torch.tensor([[*prompt, *answer[:-1]]], device=self._device)
        exact, rounded = (model(ids, logits_to_keep=len(answer)).logits[0].float() for model in self._models)
        chosen: Tensor = exact[range(len(answer)), list(answer)]
        shortfalls = exact.amax(1) - chosen
        worst = float(shortfalls.max())
        allowed = max(ROUNDING_ERRORS * float((rounded - exact).square().mean().sqrt()), MIN_TOLERANCE)
        return {
            "ok": worst <= allowed,
            "tokens": len(answer),
            "same_tokens": int((shortfalls == 0).sum()),
            "worst_logit_shortfall": worst,
            "allowed": allowed,
        }


def _load(folder: Path, device: str, dtype: torch.dtype) -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return model.to(device)


def random_prompt(length: int, vocab_size: int) -> list[int]:
    """Return random tokens, seeded by `length`."""
    return random.Random(length).choices(range(vocab_size), k=length)


def check_tokens(workload: Workload, report: Report) -> None:
    """Run prompts of several lengths in one engine at once, so that its steps mix chunked prefill with decode."""
    folder = workload.scratch / "model"
    kernels = workload.kernels()
    write_checkpoint(workload.shallow(workload.grouped_query), folder, kernels.device)
    model = Decoder(folder, kernels)
    model.graph_sizes = workload.graph_sizes
    lengths = (3, workload.context_tokens, workload.prompt_tokens)
    prompts = [random_prompt(length, model.spec.vocab_size) for length in lengths]
    answers = asyncio.run(_generate(model, prompts, workload.checked_tokens))
    checker = TransformersChecker(folder, workload.device, kernels.dtype)
    for prompt, answer in zip(prompts, answers, strict=True):
        report(f"prompt of {len(prompt)} tokens", **checker.figures(prompt, answer))


async def _generate(model: Decoder, prompts: list[list[int]], count: int) -> list[list[int]]:
    engine = Engine(model, pool_tokens=2 * sum(len(prompt) + count + 16 for prompt in prompts), overlap=True)
    events: asyncio.Queue[JobEvent] = asyncio.Queue()
    answers: list[list[int]] = [[] for _ in prompts]
    with ThreadPoolExecutor(1) as compute:
        await asyncio.get_running_loop().run_in_executor(compute, engine.calibrate)
        for index, prompt in enumerate(prompts):
            job = Job(str(index), prompt, Sampling(max_tokens=count))
            engine.submit(job, Purpose.GENERATE, events.put_nowait)
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(engine.run(compute))
            while any(len(answer) < count for answer in answers):
                if isinstance(event := await events.get(), Failed):
                    break
                if isinstance(event, Token):
                    answers[int(event.job)].append(event.sampled.token)
            stepping.cancel()
    if isinstance(event, Failed):
        raise KvrelayError(event.reason)
    return answers
