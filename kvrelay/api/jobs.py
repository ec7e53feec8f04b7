"""Turns a validated request into the jobs that workers run: prompt tokens and sampling parameters."""

import secrets
from pathlib import Path
from typing import Any

from kvrelay.api.request import OPTIONS, Options, Request, check
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ContextLengthError, InvalidRequestError, ModelError
from kvrelay.gateway.contexts.store import Content
from kvrelay.models.hub import read_json
from kvrelay.protocol.job import Job, Sampling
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
        options = check(OPTIONS, {name: value for name, value in defaults.items() if value is not None})
    except InvalidRequestError as error:
        raise ModelError(f"{path} has a bad default, {error}; --generation-config none ignores it") from None
    return options.model_dump(exclude_unset=True)


class JobBuilder:
    """Builds a request's jobs. Tokenizing takes time, so call `build` off the event loop."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._defaults = read_model_defaults(tokenizer.folder) if settings.generation_config == "auto" else {}
        self._default_max_tokens: int | None = self._defaults.pop("max_tokens", None)

    def build(self, request: Request, context: Content | None, tenant: str, version: str, limit: int) -> list[Job]:
        """Return a job for each prompt, with no id yet. `limit` bounds a prompt and its answer together."""
        options = request.options
        self.check_tokens(options)
        prompts = (
            self._tokenizer.encode_after(context, prompt, limit) if context else self._tokenizer.encode(prompt, limit)
            for prompt in request.prompts
        )
        return [
            Job(
                id="",
                prompt=tokens,
                sampling=self._sampling(request, len(tokens), limit),
                tenant=tenant,
                restore_method=options.restore,
                codec=options.codec,
                background=request.background,
                reports_progress=request.on_progress is not None,
                version=version,
                fork=request.fork,
            )
            for tokens in prompts
        ]

    def check_tokens(self, options: Options) -> None:
        self._tokenizer.check_tokens("stop_token_ids", options.stop_token_ids)
        self._tokenizer.check_tokens("logit_bias", list(options.logit_bias))

    def _sampling(self, request: Request, prompt_tokens: int, limit: int) -> Sampling:
        left_out = {
            name: value for name, value in self._defaults.items() if name not in request.options.model_fields_set
        }
        options = request.options.model_copy(update=left_out)
        room = limit - prompt_tokens
        if options.max_tokens and options.max_tokens > room:
            raise ContextLengthError(
                f"max_tokens: {options.max_tokens} after a prompt of {prompt_tokens} tokens exceeds the limit of "
                f"{limit} for both together; at most {room} fit",
                "max_tokens",
            )
        end_tokens = frozenset() if options.ignore_eos else self._tokenizer.end_tokens
        return Sampling(
            max_tokens=options.max_tokens
            or min(room, request.default_max_tokens or room, self._default_max_tokens or room),
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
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
        )
