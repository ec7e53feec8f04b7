import asyncio
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic.fields import FieldInfo

from kvrelay.cli.flags import with_flags
from kvrelay.cli.progress import say
from kvrelay.cluster.runtime import check_ray_is_encrypted, ray_runtime
from kvrelay.cluster.stopping import StopRequest, stop_signals
from kvrelay.errors import SetupError
from kvrelay.settings import KEY_SETTINGS, Settings, keys_from_environment, load_settings
from kvrelay.transport.handshake import new_secret
from kvrelay.units import format_rate

if TYPE_CHECKING:
    from kvrelay.api.listeners import Addresses
    from kvrelay.api.tokenization.tokenizer import Tokenizer
    from kvrelay.gateway.directory import Directory
    from kvrelay.protocol.messages import WorkerInfo


def _flag(name: str, field: FieldInfo) -> Any:
    # A quantity with a unit stays text until the settings read it.
    kind: Any = str if name in ("link_limit", "ttft_slo", "tpot_slo", "host_cache", "disk_cache") else field.annotation
    kind = list[str] if name in (*KEY_SETTINGS, "allowed_hosts") else kind
    if name == "model":
        return Annotated[kind | None, typer.Argument(help=field.description, show_default=False)]
    default = False if field.default in (None, False, ()) else str(field.default)
    option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, show_default=default)
    return Annotated[kind | None, option]


@with_flags({name: _flag(name, field) for name, field in Settings.model_fields.items()})
def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="KVRELAY_CONFIG", help="A YAML file of settings.")
    ] = None,
    **flags: Any,
) -> None:
    """Start a cluster and serve MODEL until interrupted.

    Each flag is also a --config key and an environment variable, such as pool_tokens and KVRELAY_POOL_TOKENS.
    """
    flags = {name: value for name, value in flags.items() if value is not None}
    settings = load_settings(flags, config)
    progress = _Progress()
    for variable in keys_from_environment(flags):
        progress(f"Taking keys from {variable} in the environment")
    try:
        _run(settings, progress, StopRequest())
    except KeyboardInterrupt:
        progress("Interrupted")
    if not settings.detach:
        progress("Stopped")


class _Progress:
    def __init__(self) -> None:
        self._started = time.monotonic()

    def __call__(self, message: str) -> None:
        with suppress(OSError):  # Shutdown must continue even if the terminal has closed.
            say(f"[{time.monotonic() - self._started:5.1f} s] {message}")


def _run(settings: Settings, progress: _Progress, stop: StopRequest) -> None:
    # These imports are local: other commands must not load torch, and Ray must be configured before it is imported.
    progress(f"Reading {settings.model}")
    from kvrelay.api.listeners import reserve_ports
    from kvrelay.api.server import configure_logging, host_gateway, read_tokenizer
    from kvrelay.models.hub import locate, resolve_commit
    from kvrelay.models.select import check_tp_degree

    configure_logging(settings)
    ports = reserve_ports(settings)
    # The tokenizer, every worker and every restart read this one commit, however the repository changes later.
    settings = settings.model_copy(update={"revision": resolve_commit(settings.model, settings.revision)})
    if settings.revision:
        progress(f"Using commit {settings.revision}")
    tokenizer = read_tokenizer(settings)
    if (settings.max_model_len or 0) > tokenizer.max_positions:
        raise SetupError(f"max_model_len is {settings.max_model_len}, above the model's {tokenizer.max_positions}")
    for setting in ("prefill_tp", "decode_tp"):
        check_tp_degree(setting, getattr(settings, setting), tokenizer.spec, settings.pool_form)
    # Workers on other machines fetch a hub model themselves.
    fetched_here = not settings.ray_address or Path(settings.model).expanduser().is_dir()
    trusted = settings.trust_remote_code
    model = locate(settings.model, settings.revision, code=trusted) if fetched_here else settings.model
    resolved = {
        "model": str(model),
        "served_model_name": settings.served_model_name or settings.model,
        **{name: file.resolve() for name in ("tls_cert", "tls_key") if (file := getattr(settings, name))},
    }
    if not settings.ray_address or (settings.state_dir and not str(settings.state_dir).startswith("~")):
        resolved["state_dir"] = settings.state_folder.resolve()
    settings = settings.model_copy(update=resolved)

    stop.check()
    progress(f"Joining Ray at {settings.ray_address}" if settings.ray_address else "Starting Ray")
    with ports, ray_runtime(settings.ray_address, settings.detach) as environment:
        from kvrelay.cluster.controller import detach
        from kvrelay.cluster.supervisor import WorkerSupervisor

        stop.check()
        if not settings.allow_plaintext:
            check_ray_is_encrypted()
        if settings.detach:
            ports.close()
            print(f"Started: {detach(settings, host_gateway, stop)}", flush=True)
            progress("The dashboard is at / on each gateway's HTTP address")
            progress("Workers start as their nodes join; `kvrelay status --wait` waits for them")
            return
        progress(f"Loading the model on {settings.prefill} prefill and {settings.decode} decode workers")
        secret = new_secret()
        supervisor = WorkerSupervisor(settings, secret, environment)
        try:
            supervisor.start(stop, on_ready=lambda worker: progress(_describe(worker)))
            supervisor.start_reconciling()
            asyncio.run(_serve(settings, tokenizer, secret, supervisor, progress, stop, ports))
        finally:
            supervisor.stop_reconciling()


async def _serve(
    settings: Settings,
    tokenizer: "Tokenizer",
    secret: bytes,
    supervisor: "Directory",
    progress: _Progress,
    stop: StopRequest,
    ports: ExitStack,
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
    await serve_until_stopped(service, _print_addresses)
    progress("Stopping")


def _print_addresses(addresses: "Addresses") -> None:
    print(f"Ready: {addresses}\nDashboard: {addresses.http}/", flush=True)


def _describe(worker: "WorkerInfo") -> str:
    runner = f"{worker.kernels} kernels" if worker.backend == "tuned" else "transformers' own code, which is slower"
    ranks = f", {1 + len(worker.followers)} ranks" if worker.followers else ""
    return f"{worker.id} is up: {worker.device}, {worker.identity.dtype}, {runner}{ranks}"
