"""Clients for the server under test: kvrelay over gRPC, or any server with OpenAI's completions route."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urljoin, urlsplit

import aiohttp
import msgspec

from kvrelay.bench.load.sampling import GREEDY, Sampling
from kvrelay.bench.load.server_settings import SETTINGS_ROUTES, ServerSettings, kvrelay_settings
from kvrelay.client import AsyncClient
from kvrelay.errors import KvrelayError, UnavailableError, invalid
from kvrelay.results import Report, RouteOption


class Progress(NamedTuple):
    """Each message of a response stream is reduced to this."""

    tokens: int  # This counts all tokens generated so far.
    cached_tokens: int | None = None
    report: Report | None = None


class Target(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def max_model_len(self) -> int | None: ...

    @property
    def settings(self) -> ServerSettings: ...

    def stream(self, prompt: list[int], output_tokens: int) -> AsyncGenerator[Progress, None]:
        """Stream an answer of exactly `output_tokens`. Every failure raises a KvrelayError."""


@dataclass(frozen=True)
class GrpcTarget:
    client: AsyncClient
    route: RouteOption | None = None
    model: str = ""
    max_model_len: int | None = None
    settings: ServerSettings = field(default_factory=dict)
    sampling: Sampling = GREEDY

    async def stream(self, prompt: list[int], output_tokens: int) -> AsyncGenerator[Progress, None]:
        tokens = 0
        options = self.sampling.options()
        chunks = self.client.stream(prompt, max_tokens=output_tokens, ignore_eos=True, route=self.route, **options)
        async with aclosing(chunks):
            async for chunk in chunks:
                tokens += len(chunk.token_ids)
                yield Progress(tokens, chunk.usage.cached_tokens if chunk.usage else None, chunk.report)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    owned_by: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    kvrelay: Report | None = None
    error: Any = None


EVENT = msgspec.json.Decoder(_Event)


@dataclass(frozen=True)
class OpenAiTarget:
    session: aiohttp.ClientSession
    base_url: str
    route: RouteOption | None
    model: str
    max_model_len: int | None
    settings: ServerSettings
    sampling_fields: dict[str, Any]

    async def stream(self, prompt: list[int], output_tokens: int) -> AsyncGenerator[Progress, None]:
        body = {"model": self.model, "prompt": prompt, "max_tokens": output_tokens, **self.sampling_fields}
        body |= {"ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        if self.route:
            body["kvrelay"] = {"route": self.route}
        url = f"{self.base_url}/completions"
        tokens = 0
        finished = False
        with _translated_errors(url):
            async with self.session.post(url, json=body, allow_redirects=False) as response:
                await _check_status(url, response)
                async for line in response.content:
                    if not line.startswith(b"data:") or line[5:].strip() in (b"", b"[DONE]"):
                        continue
                    event = EVENT.decode(line[5:])
                    if event.error:
                        raise KvrelayError(f"{url} ended a stream with an error: {event.error!s:.300}")
                    finished |= any(choice.finish_reason for choice in event.choices or ())
                    tokens = _tokens_after(event, tokens)
                    details = event.usage.prompt_tokens_details if event.usage else None
                    yield Progress(tokens, details.cached_tokens if details else None, event.kvrelay)
        if not finished:
            raise KvrelayError(f"{url} sent no stream of events that ends with a finish_reason")


def _tokens_after(event: _Event, tokens: int) -> int:
    """Return the token count after this event. An event with no usage is assumed to carry one token."""
    if event.usage and event.usage.completion_tokens:
        return event.usage.completion_tokens
    has_token = any(choice.text or not choice.finish_reason for choice in event.choices or ())
    return tokens + 1 if has_token else tokens


@asynccontextmanager
async def grpc_target(client: AsyncClient, route: RouteOption | None, sampling: Sampling) -> AsyncIterator[Target]:
    async with client:
        status = await client.status(timeout=30)
        yield GrpcTarget(client, route, status.model, status.max_model_len, kvrelay_settings(status), sampling)


@asynccontextmanager
async def openai_target(
    url: str,
    route: RouteOption | None,
    model: str | None,
    api_key: str | None,
    tls_ca: Path | None,
    sampling: Sampling = GREEDY,
) -> AsyncIterator[Target]:
    base_url = _base_url(url)
    try:
        authorities = ssl.create_default_context(cafile=tls_ca)
    except OSError as error:
        raise invalid("--tls-ca", f"cannot load {tls_ca}: {error.strerror}") from None
    # The server may close a keep-alive connection just as it is reused, which would count as a failed request.
    connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=authorities)
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        served = await _find_model(session, f"{base_url}/models", model)
        settings = await _reported_settings(session, base_url, served.owned_by)
        fields = sampling.openai_fields(served.owned_by)
        yield OpenAiTarget(session, base_url, route, served.id, served.max_model_len, settings, fields)


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.username:
        raise invalid("--url", "should be like http://127.0.0.1:8000/v1, with any key in --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


async def _find_model(session: aiohttp.ClientSession, url: str, name: str | None) -> _Model:
    with _translated_errors(url):
        async with session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(30)) as response:
            if name and response.status == 404:
                return _Model(name)
            await _check_status(url, response)
            models = msgspec.json.decode(await response.read(), type=_Models).data
    if name:
        # llama.cpp answers to any name, and still needs its own sampling fields.
        unlisted = _Model(name, owned_by=models[0].owned_by if models else None)
        return next((model for model in models if model.id == name), unlisted)
    if len(models) != 1:
        raise invalid("--model", f"is needed, because {url} lists {[model.id for model in models]!s:.300}")
    return models[0]


async def _reported_settings(session: aiohttp.ClientSession, base_url: str, owner: str | None) -> ServerSettings:
    """Return what a known kind of server says about itself. A proxy in front of it may not pass the request on."""
    settings = {"owned_by": owner} if owner else {}
    if route := SETTINGS_ROUTES.get(owner or ""):
        url = urljoin(f"{base_url}/", route.path)
        with suppress(KvrelayError), _translated_errors(url):
            async with session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(30)) as response:
                await _check_status(url, response)
                settings |= route.read(msgspec.json.decode(await response.read(), type=dict[str, Any]))
    return settings


async def _check_status(url: str, response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        body = " ".join((await response.text(errors="replace")).split())
        advice = "; a --url is sent only the key in --api-key" if response.status == 401 else ""
        raise KvrelayError(f"{url} answered {response.status} {response.reason}: {body:.300}{advice}")


@contextmanager
def _translated_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise UnavailableError(f"{url} is unavailable: {str(error) or 'it did not answer'}") from None
    except ValueError as error:
        raise KvrelayError(f"{url} does not answer as OpenAI's API does: {error}") from None
