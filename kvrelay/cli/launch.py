"""Starts Ray, the workers and the gateway for `kvrelay serve` or an `LLM`, and stops them."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.api.listeners import Addresses, reserve_ports
from kvrelay.api.tokenization.template_file import template_text
from kvrelay.cluster.runtime import check_ray_is_encrypted, ray_runtime
from kvrelay.cluster.stopping import StopRequest, stop_signals
from kvrelay.collector import collector_paused
from kvrelay.errors import ModelError, SetupError
from kvrelay.models.hub import locate, resolve_commit
from kvrelay.progress import say
from kvrelay.settings import Settings
from kvrelay.transport.handshake import new_secret
from kvrelay.units import format_rate

if TYPE_CHECKING:
    from kvrelay.api.tokenization.tokenizer import Tokenizer
    from kvrelay.gateway.directory import Directory
    from kvrelay.models.spec import ModelSpec
    from kvrelay.protocol.messages import WorkerInfo


def launch(settings: Settings, key_variables: list[str]) -> None:
    progress = Progress()
    for variable in key_variables:
        progress(f"Taking keys from {variable} in the environment")
    try:
        run_server(settings, progress, _print_addresses)
    except KeyboardInterrupt:
        progress("Interrupted")
    if not settings.detach:
        progress("Stopped")


class Progress:
    def __init__(self, is_shown: bool = True) -> None:
        self.is_shown = is_shown
        self._started = time.monotonic()

    def __call__(self, message: str) -> None:
        if not self.is_shown:
            return
        with suppress(OSError):  # Shutdown must continue even if the terminal has closed.
            say(f"[{time.monotonic() - self._started:5.1f} s] {message}")


def run_server(requested: Settings, progress: Progress, on_ready: Callable[[Addresses], None]) -> None:
    """Serve until a stop signal arrives. One that arrives during start-up raises KeyboardInterrupt.

    Ray and the workers' processes start first, so that their imports overlap with this process's own.
    The imports are local for that reason, and because Ray must be configured before it is imported.
    """
    stop = StopRequest()
    progress(f"Reading {requested.model}")
    ports = reserve_ports(requested)
    # The tokenizer, every worker and every restart read this one commit, however the repository changes later.
    requested = requested.model_copy(update={"revision": resolve_commit(requested.model, requested.revision)})
    if requested.revision:
        progress(f"Using commit {requested.revision}")
    settings = _with_resolved_paths(requested)
    # A degree that does not fit the model must not start its ranks, and a detached service would outlive a refusal.
    reads_first = settings.detach or max(settings.prefill_tp, settings.decode_tp) > 1
    tokenizer = _read_model(requested) if reads_first else None

    stop.check()
    progress(f"Joining Ray at {settings.ray_address}" if settings.ray_address else "Starting Ray")
    with ports, ray_runtime(settings.ray_address, settings.detach, _import_torch) as environment:
        from kvrelay.cluster.controller import detach
        from kvrelay.cluster.layout import with_default_workers
        from kvrelay.cluster.supervisor import WorkerSupervisor

        stop.check()
        if not settings.allow_plaintext:
            check_ray_is_encrypted()
        settings = with_default_workers(settings)
        if settings.prefill != requested.prefill:
            progress("There is one GPU, so one worker does both prefill and decode; --prefill 1 would run two on it")
        if settings.detach:
            from kvrelay.api.server import host_gateway

            ports.close()
            print(f"Started: {detach(settings, host_gateway, stop)}", flush=True)
            progress("The dashboard is at / on each gateway's HTTP address")
            progress("Workers start as their nodes join; `kvrelay status --wait` waits for them")
            return
        secret = new_secret()
        supervisor = WorkerSupervisor(settings, secret, environment, progress)
        try:
            supervisor.create_actors()
            tokenizer = tokenizer or _read_model(requested)
            progress(f"Loading the model on {settings.prefill} prefill and {settings.decode} decode workers")
            supervisor.start(
                stop, _spec_for_workers(settings, tokenizer), on_ready=lambda worker: progress(_describe(worker))
            )
            supervisor.start_reconciling()
            asyncio.run(_serve(settings, tokenizer, secret, supervisor, progress, stop, ports, on_ready))
        finally:
            supervisor.stop_reconciling()


def _with_resolved_paths(settings: Settings) -> Settings:
    """Return settings that mean the same in Ray's processes, which have another working directory and home."""
    resolved: dict[str, Any] = {"served_model_name": settings.served_name}
    # Workers on other machines fetch a hub model themselves.
    if not settings.ray_address or Path(settings.model).expanduser().is_dir():
        folder = locate(settings.model, settings.revision, weights=False, code=settings.trust_remote_code)
        resolved["model"] = str(folder)
    if settings.draft_model and (draft_folder := Path(settings.draft_model).expanduser()).is_dir():
        resolved["draft_model"] = str(draft_folder.resolve())
    resolved["lora_modules"] = {
        name: str(adapter_folder.resolve()) if (adapter_folder := Path(path).expanduser()).is_dir() else path
        for name, path in settings.lora_modules.items()
    }
    if settings.chat_template:
        resolved["chat_template"] = template_text(settings.chat_template)
    if settings.tokenizer == settings.model:
        resolved["tokenizer"] = None
    elif settings.tokenizer and (tokenizer_folder := Path(settings.tokenizer).expanduser()).is_dir():
        resolved["tokenizer"] = str(tokenizer_folder.resolve())
    resolved |= {name: file.resolve() for name in ("tls_cert", "tls_key") if (file := getattr(settings, name))}
    if not settings.ray_address or (settings.state_dir and not str(settings.state_dir).startswith("~")):
        resolved["state_dir"] = settings.state_folder.resolve()
    return settings.model_copy(update=resolved)


def _import_torch() -> None:
    """Import torch while Ray starts. The rest of `_read_model`'s imports then overlap with the workers'."""
    with collector_paused():
        import torch  # noqa: F401


def _read_model(settings: Settings) -> "Tokenizer":
    """Check the model against the settings, and only then download its weights for a private cluster's workers."""
    with collector_paused():
        from kvrelay.api.lora import check_lora_modules
        from kvrelay.api.server import configure_logging
        from kvrelay.api.tokenization.tokenizer import read_tokenizer
        from kvrelay.models.options import ModelOptions
        from kvrelay.models.precision import check_dtype
        from kvrelay.models.select import check_options, check_tp_degree

        configure_logging(settings)
        tokenizer = read_tokenizer(settings)
    if (settings.max_model_len or 0) > tokenizer.max_positions:
        raise SetupError(f"max_model_len is {settings.max_model_len}, above the model's {tokenizer.max_positions}")
    for setting in ("prefill_tp", "decode_tp"):
        check_tp_degree(
            setting, getattr(settings, setting), tokenizer.spec, settings.pool_form, settings.enable_expert_parallel
        )
    check_options(ModelOptions.of(settings), tokenizer.spec)
    check_dtype(tokenizer.folder, settings.dtype)
    check_lora_modules(settings, tokenizer.spec)
    if settings.draft_model:
        _read_draft_model(settings.draft_model, tokenizer, with_weights=not settings.ray_address)
    if not settings.ray_address:
        locate(settings.model, settings.revision, code=settings.trust_remote_code)
    return tokenizer


def _read_draft_model(name: str, tokenizer: "Tokenizer", with_weights: bool) -> None:
    from kvrelay.api.tokenization.draft_check import check_draft_model

    try:
        check_draft_model(locate(name, weights=False), tokenizer)
        locate(name, weights=with_weights)
    except ModelError as error:
        raise ModelError(f"--draft-model: {error}") from error


def _spec_for_workers(settings: Settings, tokenizer: "Tokenizer") -> "ModelSpec | None":
    """Return the tuned model's spec, unless workers on other machines must each read their own copy of its config."""
    from kvrelay.models.spec import ModelSpec

    return tokenizer.spec if isinstance(tokenizer.spec, ModelSpec) and not settings.ray_address else None


async def _serve(
    settings: Settings,
    tokenizer: "Tokenizer",
    secret: bytes,
    supervisor: "Directory",
    progress: Progress,
    stop: StopRequest,
    ports: ExitStack,
    on_ready: Callable[[Addresses], None],
) -> None:
    from kvrelay.api.server import new_service, serve_until_stopped
    from kvrelay.worker.weights.saved import describe_saved_update

    service = new_service(settings, tokenizer, secret, supervisor)
    await service.gateway.connect(supervisor.roster().workers)
    for line in describe_saved_update(supervisor.roster().workers):
        progress(line)
    if links := (await service.status()).links:
        transports = ", ".join(sorted({link.transport for link in links}))
        progress(f"Workers are linked by {transports}, at {format_rate(min(link.bytes_per_s for link in links))}")
    if service.max_model_len < (settings.max_model_len or tokenizer.max_positions):
        progress(f"Requests are limited to the pool's {service.max_model_len} tokens; --pool-tokens raises that")

    loop = asyncio.get_running_loop()
    for number in stop_signals():
        # `loop.add_signal_handler` would restore the fatal defaults when the loop closes, before Ray is down.
        signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(service.stopped.set))
    stop.check()
    ports.close()
    await serve_until_stopped(service, on_ready)
    progress("Stopping")


def _print_addresses(addresses: Addresses) -> None:
    print(f"Ready: {addresses}\nDashboard: {addresses.http}/", flush=True)


def _describe(worker: "WorkerInfo") -> str:
    runner = f"{worker.kernels} kernels" if worker.backend == "tuned" else "transformers' own code, which is slower"
    ranks = f", {1 + len(worker.followers)} ranks" if worker.followers else ""
    draft_model = ", a draft model" if "model" in worker.drafters else ""
    return f"{worker.id} is up: {worker.device}, {worker.identity.dtype}, {runner}{ranks}{draft_model}"
