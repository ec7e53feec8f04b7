"""Turns a validated request into the jobs that workers run: prompt tokens and sampling parameters."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvrelay.api.formats.plan import AnswerPlan, AnswerPlanner, Parser
from kvrelay.api.limits.length import LengthLimit
from kvrelay.api.output_buffer import LOGPROB_BYTES, MAX_ANSWER_BYTES
from kvrelay.api.prompt_output import PromptOutput, prompt_output
from kvrelay.api.request import Options, Prompt, Request, check_chat_options, check_options
from kvrelay.api.tokenization.detokenizer import TextRules
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.recipe import Recipe
from kvrelay.errors import ContextLengthError, InvalidRequestError, ModelError, invalid
from kvrelay.gateway.contexts.content import Content
from kvrelay.models.hub import read_json
from kvrelay.protocol.job import CacheSalt, Job, KeepWarm, Sampling
from kvrelay.settings import Settings

MODEL_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def read_model_defaults(folder: Path) -> dict[str, Any]:
    """Return the options that the model's generation_config.json sets, under the names that requests use."""
    path = folder / "generation_config.json"
    stated = read_json(path) if path.exists() else {}
    defaults = {name: stated.get(name) for name in MODEL_OPTIONS} | {"max_tokens": stated.get("max_new_tokens")}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        options = check_options({name: value for name, value in defaults.items() if value is not None})
    except InvalidRequestError as error:
        raise ModelError(f"{path} has a bad default, {error}; --generation-config none ignores it") from None
    return options.model_dump(exclude_unset=True)


@dataclass(frozen=True)
class PreparedPrompt:
    """One prompt of a request, with all that is needed to run its choices and to turn their tokens into chunks."""

    job: Job
    """The job lacks only its id and its choice."""
    text_rules: TextRules
    new_parser: Callable[[], Parser] | None
    output: PromptOutput | None


class JobBuilder:
    """Builds a request's jobs. Tokenizing and compiling take time, so call its methods off the event loop."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._planner = AnswerPlanner(tokenizer)
        self._processed_logprobs = settings.logprobs_mode == "processed_logprobs"
        self._defaults = read_model_defaults(tokenizer.folder) if settings.generation_config == "auto" else {}
        self._default_max_tokens: int | None = self._defaults.pop("max_tokens", None)

    def build(
        self,
        request: Request,
        context: Content | None,
        tenant: str,
        version: str,
        length_limit: LengthLimit,
        adapter: str = "",
    ) -> list[PreparedPrompt]:
        options, tokenizer = request.options, self._tokenizer
        self._check_options(options, request.prompts[0].is_chat)
        longest = length_limit.tokens(is_compacted=bool(request.recipe or (context and context.segments)))
        prepared, plan = [], None
        for prompt, seed in zip(request.prompts, request.seeds or repeat(options.seed), strict=False):
            if context:
                tokens = tokenizer.encode_after(context, prompt, longest, options)
            else:
                tokens = tokenizer.encode(prompt, longest, options=options)
            recipe = _recipe_of(context, tokens) if context else request.recipe
            limit = length_limit.for_prompt(prompt.field, len(tokens), recipe)
            is_chat = request.templated or prompt.is_chat
            if is_chat or plan is None:  # Only a chat's plan depends on its prompt.
                plan = self._planner.plan(options, tokens, is_chat)
            job = Job(
                id="",
                prompt=tokens,
                sampling=self._sampling(request, plan, seed, self._max_tokens(request, len(tokens), limit)),
                tenant=tenant,
                restore_method=options.restore,
                codec=options.codec,
                background=request.background,
                reports_progress=request.on_progress is not None,
                version=version,
                adapter=adapter,
                fork=request.fork,
                priority=options.priority,
                keep_warm=self._keep_warm(request, prompt, tokens, limit),
                prompt_logprobs=_prompt_logprobs(options, prompt),
            )
            # A chat answer drops its leading space, unless a grammar or the message that it continues needs it.
            rules = TextRules(
                tokenizer,
                options.stop,
                is_chat and not options.continue_final_message and not options.structured_outputs,
                shown_tokens=plan.shown_tokens if options.skip_special_tokens else tokenizer.special_tokens.keys(),
                includes_stop=options.include_stop_str_in_output,
                min_tokens=options.min_tokens,
            )
            output = prompt_output(tokenizer, prompt, tokens, options)
            job = _on_context(job, options, context, recipe)
            prepared.append(PreparedPrompt(job, rules, plan.new_parser, output))
        if (count := options.n * count_prompt_logprobs(prepared)) > (most := MAX_ANSWER_BYTES // LOGPROB_BYTES):
            raise invalid("prompt_logprobs", f"would give {count} logprobs, top ones included, and the limit is {most}")
        return prepared

    def check_for_document(self, options: Options) -> None:
        """Refuse the options of a question on a document, before any of its notes is written."""
        if options.context:
            raise invalid("context", "cannot come before a document")
        self._check_options(options, is_chat=False)
        self._planner.plan(options, [], is_chat=False)

    def _check_options(self, options: Options, is_chat: bool) -> None:
        check_chat_options(options, is_chat)
        self._tokenizer.check_tokens("stop_token_ids", options.stop_token_ids)
        self._tokenizer.check_tokens("logit_bias", list(options.logit_bias))

    def _keep_warm(self, request: Request, prompt: Prompt, tokens: list[int], limit: int) -> KeepWarm | None:
        if not (warm := request.warm_prefix):
            return None
        if not prompt.is_chat or warm.messages > len(prompt.content):
            raise invalid("warm_prefix", f"covers {warm.messages} messages, which the prompt does not have")
        length = self._tokenizer.prefix_length(prompt, request.options, warm.messages, tokens, limit)
        return KeepWarm(length, warm.seconds)

    def _max_tokens(self, request: Request, prompt_tokens: int, limit: int) -> int:
        options, room = request.options, limit - prompt_tokens
        for name, wanted in (("max_tokens", options.max_tokens or 0), ("min_tokens", options.min_tokens)):
            if wanted > room:
                raise ContextLengthError(
                    f"{name}: {wanted} after a prompt of {prompt_tokens} tokens exceeds the limit of "
                    f"{limit} for both together; at most {room} fit",
                    name,
                )
        if (most := request.fitted_max_tokens or options.max_tokens) is not None and options.min_tokens > most:
            raise invalid("min_tokens", f"{options.min_tokens} is more than max_tokens, which is {most}")
        if options.max_tokens is not None:
            return max(options.max_tokens, 1)  # A prefill always samples a token. `Answer` drops one that is unwanted.
        default = min(request.default_max_tokens or room, self._default_max_tokens or room)
        return max(options.min_tokens, min(room, request.fitted_max_tokens or default))

    def _sampling(self, request: Request, plan: AnswerPlan, seed: int | None, max_tokens: int) -> Sampling:
        left_out = {
            name: value for name, value in self._defaults.items() if name not in request.options.model_fields_set
        }
        options = request.options.model_copy(update=left_out)
        end_tokens = frozenset() if options.ignore_eos else self._tokenizer.end_tokens | plan.stop_tokens
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if seed is None else seed % 2**64,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            stop_tokens=end_tokens.union(options.stop_token_ids, self._tokenizer.special_among(options.stop)),
            logprobs=options.logprobs,
            processed_logprobs=self._processed_logprobs and options.logprobs is not None,
            min_tokens=options.min_tokens,
            grammar=plan.grammar,
        )


def _recipe_of(context: Content, prompt: list[int]) -> Recipe | None:
    """Return the recipe of the context's segments that the prompt starts with. The last token needs its own slot."""
    return context.recipe(prompt[: context.shared_with(prompt[:-1])]) if context.segments else None


def _on_context(job: Job, options: Options, context: Content | None, recipe: Recipe | None) -> Job:
    """Compact the recipe's part of the prompt, and salt only the blocks after the context's."""
    if context and context.compaction and job.scores_prompt:
        field = "echo" if options.prompt_logprobs is None else "prompt_logprobs"
        raise invalid(field, "cannot give a prompt's logprobs on a compacted context, which lacks most of its keys")
    in_slots = job.compacted(recipe) if recipe else job
    if not options.cache_salt:
        return in_slots
    shared_slots = context.shared_with(job.prompt) - in_slots.saved_slots if context else 0
    return replace(in_slots, cache_salt=CacheSalt(options.cache_salt, shared_slots // BLOCK_TOKENS))


def _prompt_logprobs(options: Options, prompt: Prompt) -> int | None:
    """Return the top logprobs that each prompt token needs. An echoed prompt has logprobs if the answer has."""
    echoed = options.logprobs if options.echo and not prompt.is_chat else None
    return max((count for count in (options.prompt_logprobs, echoed) if count is not None), default=None)


def count_prompt_logprobs(prompts: Sequence[PreparedPrompt]) -> int:
    """Count the logprobs that the workers send for these prompts, top ones included."""
    jobs = (prompt.job for prompt in prompts)
    return sum(len(job.prompt) * (1 + job.prompt_logprobs) for job in jobs if job.prompt_logprobs is not None)
