"""The stage that compares the engine's greedy tokens and prompt logprobs with transformers' logits."""

import asyncio
import math
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM

from kvrelay.bench.gpu.checkpoints import write_checkpoint
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.errors import KvrelayError
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.job import Failed, Job, JobEvent, Progress, Sampled, Sampling, Token
from kvrelay.protocol.vocabulary import Vocabulary

ROUNDING_ERRORS = 8
"""A chosen token's logit may trail the best by this many times the rms error of transformers in the same dtype."""
MIN_TOLERANCE = 1e-3
PATTERN = "([a-h][0-4])+"
"""Each token of this pattern has another mask than the last, so a mask that is a step late shows."""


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
        allowed = _allowed_error(exact, rounded)
        return {
            "ok": worst <= allowed,
            "tokens": len(answer),
            "same_tokens": int((shortfalls == 0).sum()),
            "worst_logit_shortfall": worst,
            "allowed": allowed,
        }

    @torch.inference_mode()
    def scoring_figures(self, prompt: Sequence[int], scored: Sequence[Sampled]) -> dict[str, float]:
        ids = torch.tensor([prompt], device=self._device)
        exact, rounded = (model(ids).logits[0, :-1].float().log_softmax(1) for model in self._models)
        expected = exact[range(len(prompt) - 1), list(prompt[1:])].cpu()
        worst = float((torch.tensor([each.logprob for each in scored]) - expected).abs().max())
        allowed = _allowed_error(exact, rounded)
        return {"ok": worst <= allowed, "tokens": len(scored), "worst_error": worst, "allowed": allowed}


def _allowed_error(exact: Tensor, rounded: Tensor) -> float:
    return max(ROUNDING_ERRORS * float((rounded - exact).square().mean().sqrt()), MIN_TOLERANCE)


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
    sampling = Sampling(workload.checked_tokens)
    free = [Job(f"prompt of {len(prompt)} tokens", prompt, sampling) for prompt in prompts]
    scored = Job("prompt logprobs", prompts[1][::-1], Sampling(1), prompt_logprobs=1)
    constrained = Job("grammar", prompts[0], Sampling(sampling.max_tokens, grammar=f"start: /{PATTERN}/"))
    jobs = [*free, scored]
    pool_tokens = 2 * sum(len(job.prompt) + sampling.max_tokens + 16 for job in (*jobs, constrained))
    engine, tokenizer = Engine(model, pool_tokens, overlap=True), Tokenizer.from_file(str(folder / "tokenizer.json"))
    if has_llguidance := find_spec("llguidance") is not None:
        engine.executor.grammars.set_vocabulary(Vocabulary.of(tokenizer, model.spec.vocab_size, []))
        jobs.append(constrained)
    drafted = Job("speculation", prompts[0], sampling)
    answers, prompt_logprobs, accepted = asyncio.run(_generate(engine, jobs, drafted))

    checker = TransformersChecker(folder, workload.device, kernels.dtype)
    for job in free:
        report(job.id, **checker.figures(job.prompt, answers[job.id]))
    figures = checker.figures(drafted.prompt, answers[drafted.id])
    same = answers[drafted.id] == answers[free[0].id]
    report(drafted.id, **figures | {"ok": figures["ok"] and accepted > 0}, accepted=accepted, same_as_without=same)
    report(scored.id, **checker.scoring_figures(scored.prompt, prompt_logprobs))
    if has_llguidance:
        text = tokenizer.decode(answers[constrained.id])
        report(constrained.id, ok=re.fullmatch(PATTERN, text) is not None, text=text)
    else:
        report(constrained.id, skipped="llguidance is not installed")


async def _generate(engine: Engine, jobs: list[Job], drafted: Job) -> tuple[dict[str, list[int]], list[Sampled], int]:
    """Run `jobs` together, and then `drafted` alone, with the model as its own draft model.

    Return each job's answer, the prompt logprobs of the one job that asks for them, and the accepted draft tokens.
    """
    scheduler = engine.scheduler
    with ThreadPoolExecutor(1) as compute:
        await asyncio.get_running_loop().run_in_executor(compute, engine.calibrate)
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(engine.run(compute))
            events = await _run_together(engine, jobs)
            # At the measured prices, such a draft model would never be used.
            engine.cost_memory_s, scheduler.costs = math.inf, scheduler.costs._replace(step_s=1e3)
            engine.add_draft_model(engine.model)
            events += await _run_together(engine, [drafted])
            stepping.cancel()
    answers: defaultdict[str, list[int]] = defaultdict(list)
    prompt_logprobs: list[Sampled] = []
    for event in events:
        if isinstance(event, Failed):
            raise KvrelayError(event.reason)
        if isinstance(event, Progress):
            prompt_logprobs += event.logprobs_from(len(prompt_logprobs))
        elif isinstance(event, Token):
            answers[event.job].append(event.sampled.token)
    return answers, prompt_logprobs, sum(event.accepted for event in events if isinstance(event, Token))


async def _run_together(engine: Engine, jobs: list[Job]) -> list[JobEvent]:
    queue: asyncio.Queue[JobEvent] = asyncio.Queue()
    for job in jobs:
        engine.submit(job, Purpose.GENERATE, queue.put_nowait)
    events, unfinished = [], len(jobs)
    while unfinished:
        events.append(event := await queue.get())
        if isinstance(event, Failed) or (isinstance(event, Token) and event.sampled.finish):
            unfinished -= 1
    return events
