"""Turns a validated request into the jobs that workers run: prompt tokens and sampling parameters."""

import secrets

from kvrelay.api.request import Options, Request
from kvrelay.api.vocabulary import Vocabulary
from kvrelay.cluster.context_store import Content
from kvrelay.engine.job import Job, Sampling
from kvrelay.errors import invalid
from kvrelay.settings import Settings


class JobBuilder:
    """Tokenizing takes time, so call `build` off the event loop."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def build(self, request: Request, context: Content | None, tenant: str, version: str, limit: int) -> list[Job]:
        """Return a job for each prompt, with no id yet. `limit` bounds a prompt and its answer together."""
        options, vocabulary = request.options, self._vocabulary
        self.check_tokens(options)
        prompts = (
            vocabulary.encode_after(context, prompt, limit) if context else vocabulary.encode(prompt, limit)
            for prompt in request.prompts
        )
        return [
            Job(
                id="",
                prompt=tokens,
                sampling=self._sampling(request, len(tokens), limit),
                tenant=tenant,
                way=options.restore,
                codec=options.codec,
                background=request.background,
                reports_progress=request.on_progress is not None,
                version=version,
                fork=request.fork,
            )
            for tokens in prompts
        ]

    def check_tokens(self, options: Options) -> None:
        self._vocabulary.check_tokens("stop_token_ids", options.stop_token_ids)
        self._vocabulary.check_tokens("logit_bias", list(options.logit_bias))

    def _sampling(self, request: Request, prompt_tokens: int, limit: int) -> Sampling:
        options, room = request.options, limit - prompt_tokens
        if options.max_tokens and options.max_tokens > room:
            raise invalid(
                "max_tokens",
                f"{options.max_tokens} after a prompt of {prompt_tokens} tokens exceeds the limit of "
                f"{limit} for both together; at most {room} fit",
            )
        end_tokens = frozenset() if options.ignore_eos else self._vocabulary.end_tokens
        return Sampling(
            max_tokens=options.max_tokens or min(room, request.default_max_tokens or room),
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            stop_tokens=end_tokens.union(options.stop_token_ids, self._vocabulary.special_among(options.stop)),
            logprobs=options.logprobs,
        )
