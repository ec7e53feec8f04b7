"""The settings of `kvrelay serve`. Each is defined once here, as a flag, a YAML key and a variable."""

import ipaddress
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from kvrelay.connecting import DEFAULT_GRPC_PORT, DEFAULT_HOST, KEY
from kvrelay.errors import SetupError
from kvrelay.results import KVCacheDtype, PoolForm, Quantization, Requirement, Role
from kvrelay.units import parse_rate, parse_seconds, parse_size

DEFAULT_TENANT = "default"
TENANT = re.compile(r"[\w.-]{1,64}", re.ASCII)
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#@*]+")
ADAPTER_NAME = re.compile(r"\w[\w.:@+/-]{0,127}", re.ASCII)
KEY_SETTINGS = ("api_key", "operator_key", "metrics_key")
SLOWEST_LINK_BYTES_PER_S = 125_000
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]
Size = Annotated[int, BeforeValidator(parse_size)]


def link_rate(text: object) -> float:
    if (rate := parse_rate(text)) < SLOWEST_LINK_BYTES_PER_S:
        raise ValueError("should be at least 1Mbit, below which a link looks dead")
    return rate


def _listed(value: object) -> object:
    """Split a comma-separated string, which is how a variable or a single YAML value gives a list."""
    return [part.strip() for part in str(value).split(",")] if isinstance(value, str | int) else value


def _off_as_text(value: object) -> object:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else value


def _origins(value: Any) -> list[str]:
    """Read origins that are repeated, separated by commas, or in a JSON list as vLLM takes them."""
    origins = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        text = str(entry).strip()
        listed = json.loads(text) if text.startswith("[") else text.split(",")
        origins += [str(origin).strip().lower().removesuffix("/") for origin in listed]
    for origin in origins:
        if not ORIGIN.fullmatch(origin):
            raise ValueError(f"{origin!r} should be * or a scheme and a host with no path, such as https://app.example")
    return origins


def _lora_modules(value: Any) -> dict[str, str]:
    """Read a mapping, or entries that are repeated or separated by commas: NAME=PATH, or vLLM's JSON objects."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = value if isinstance(value, list | tuple) else [value]
        pairs = [pair for entry in entries for pair in _lora_entry(entry)]
    for name, path in pairs:
        if not (path and isinstance(path, str | os.PathLike)):
            raise ValueError(f"{name} needs a folder or a name on the hub, as in NAME=PATH")
    if repeated := [name for name, count in Counter(str(name) for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"names {repeated[0]} more than once")
    return {str(name): os.fspath(path) for name, path in pairs}


def _lora_entry(entry: Any) -> list[tuple[Any, Any]]:
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = json.loads(entry)
    if isinstance(entry, Mapping):
        if "name" not in entry or entry.keys() - {"name", "path", "base_model_name"}:
            raise ValueError("an object should have the keys name and path")
        return [(entry["name"], entry.get("path"))]
    # A comma that no NAME= follows is part of a path.
    parts = (part.partition("=") for part in re.split(rf",\s*(?={ADAPTER_NAME.pattern}=)", str(entry)))
    return [(name.strip(), path.strip()) for name, _, path in parts]


def check_adapter_name(name: str, settings: "Settings") -> None:
    if not ADAPTER_NAME.fullmatch(name):
        allowed = "1 to 128 of A-Z, a-z, 0-9 and _ . : @ + / -, and start with a letter, a digit or _"
        raise ValueError(f"an adapter's name should be {allowed}; {name[:200]!r} is not")
    if name in (settings.model, settings.served_name):
        raise ValueError(f"{name} is the base model's name, so an adapter cannot have it")


def split_key(entry: SecretStr) -> tuple[str, str]:
    """Return the tenant and the key of an `api_key` entry."""
    tenant, colon, key = entry.get_secret_value().partition(":")
    return (tenant, key) if colon else (DEFAULT_TENANT, tenant)


Keys = Annotated[tuple[SecretStr, ...], NoDecode, BeforeValidator(_listed)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KVRELAY_", env_ignore_empty=True, extra="forbid", frozen=True, coerce_numbers_to_str=True
    )

    model: str = Field(min_length=1, description="A model's name on the Hugging Face hub, or its folder.")
    prefill: int = Field(
        1,
        ge=0,
        description="Prefill workers. 0 colocates, and is the default on a single GPU unless --decode is given.",
    )
    decode: int = Field(1, ge=1, description="Decode workers.")
    prefill_tp: int = Field(1, ge=1, description="Tensor-parallel ranks of each prefill worker, one per device.")
    decode_tp: int = Field(1, ge=1, description="Tensor-parallel ranks of each decode worker, one per device.")
    enable_expert_parallel: bool = Field(
        False, description="Give each tensor-parallel rank whole experts, and not a slice of every expert."
    )
    host: str = Field(DEFAULT_HOST, min_length=1, description="The address to listen on.")
    grpc_port: int = Field(DEFAULT_GRPC_PORT, ge=0, le=65535, description="The gRPC port; 0 picks a free one.")
    http_port: int = Field(8000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    api_key: Keys = Field((), description="KEY or TENANT:KEY, which callers must send. May be repeated.")
    operator_key: Keys = Field((), description="A key that may also operate the cluster. May be repeated.")
    metrics_key: Keys = Field((), description="A key that may only read cluster-wide metrics. May be repeated.")
    allow_anonymous: bool = Field(False, description="Serve callers that have no key, even beyond loopback.")
    allowed_hosts: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_listed)] = Field(
        (), description="A DNS name of this server, which callers without a key may use. May be repeated."
    )
    allowed_origins: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_origins)] = Field(
        (), description="An origin whose web pages may call this server, such as https://app.example. May be repeated."
    )
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, to serve both protocols over TLS.")
    tls_key: Path | None = Field(None, description="The certificate's private key, if it is in a separate file.")
    allow_plaintext: bool = Field(False, description="Serve without TLS, or use a Ray without it, beyond loopback.")
    max_requests: int = Field(1024, ge=1, description="Concurrent completions per gateway, before it refuses more.")
    log_requests: bool = Field(False, description="Log a line for each request, with no text in it.")
    otlp_traces_endpoint: str | None = Field(None, description="The URL to which OpenTelemetry traces are sent.")
    ray_address: str | None = Field(None, description="Run the workers on this Ray cluster, not on a private one.")
    detach: bool = Field(False, description="Leave the service running on that cluster, until `kvrelay stop`.")
    gateways: int = Field(1, ge=1, description="With --detach, how many nodes run a gateway, this one first.")
    by_role: bool = Field(False, description="Run workers where nodes offer kvrelay_prefill and kvrelay_decode.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto is cuda if the cluster has a GPU.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="auto is the fastest type that holds every weight exactly."
    )
    quantization: Quantization | None = Field(
        None, description="Quantize the weights as they load, which is lossy. A quantized checkpoint needs no flag."
    )
    kv_cache_dtype: KVCacheDtype = Field("auto", description="auto is the model's dtype. fp8 is smaller, and lossy.")
    speculation: Annotated[Literal["auto", "off"], BeforeValidator(_off_as_text)] = Field(
        "auto", description="auto drafts tokens wherever that saves time."
    )
    draft_model: str | None = Field(
        None, min_length=1, description="A small model with the same tokenizer, to draft tokens for speculation."
    )
    lora_modules: Annotated[dict[str, str], NoDecode, BeforeValidator(_lora_modules)] = Field(
        {}, description="NAME=PATH of a LoRA adapter, which a request's model can name. May be repeated."
    )
    kernels: Literal["auto", "avx512-bf16", "amx", "avx512", "avx2", "triton", "reference"] = Field(
        "auto", description="auto is the fastest set that runs on each worker."
    )
    transport: Literal["auto", "tcp"] = Field("auto", description="auto is UCX, or TCP where UCX is missing.")
    require_transport: Requirement | None = Field(None, description="Fail rather than fall back from this transport.")
    max_model_len: int | None = Field(None, ge=2, description="A limit on prompt plus output, below the model's.")
    pool_tokens: int | None = Field(None, ge=2, description="The size of each worker's KV cache, in tokens.")
    pool_form: PoolForm = Field("kv", description="What the pool holds. Hidden states use less memory, but more time.")
    host_cache: Size = Field(0, description="Each worker's KV cache tier in host memory, such as 8GiB.")
    disk_cache: Size = Field(0, description="Each worker's KV cache tier on disk, such as 100GiB.")
    state_dir: Path | None = Field(None, description="Where contexts, caches and weights go: ~/.local/state/kvrelay.")
    context_quota: int = Field(10_000_000, ge=0, description="Tokens that each tenant may keep in named contexts.")
    link_limit: Annotated[float, BeforeValidator(link_rate)] | None = Field(
        None, description="A cap on the rate at which each worker sends KV cache, such as 200Mbit."
    )
    ttft_slo: Seconds | None = Field(None, description="The SLO for time to first token (TTFT), such as 2s.")
    tpot_slo: Seconds | None = Field(None, description="The SLO for time per output token (TPOT), such as 50ms.")
    revision: str | None = Field(None, min_length=1, description="The branch, tag or commit of a model on the hub.")
    tokenizer: str | None = Field(None, min_length=1, description="A tokenizer's name or folder, if not the model's.")
    chat_template: str | None = Field(None, min_length=1, description="A Jinja chat template's file, or its text.")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        "raw_logprobs", description="Whether logprobs are the model's own, or those of the distribution sampled."
    )
    generation_config: Literal["auto", "none"] = Field(
        "auto", description="auto takes sampling defaults from the model's generation_config.json."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that the model's repository comes with.")
    served_model_name: str | None = Field(None, description="The model's name in requests, if not MODEL.")

    def degree(self, role: Role) -> int:
        return self.prefill_tp if role == "prefill" else self.decode_tp

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def state_folder(self) -> Path:
        """The state directory, resolved against the environment of the calling process."""
        usual = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "kvrelay"
        return (self.state_dir or usual).expanduser()

    @property
    def is_private(self) -> bool:
        """Whether `host` is a loopback address, which only this machine can reach."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @field_validator("tls_cert", "tls_key")
    @classmethod
    def _expand_home(cls, file: Path | None) -> Path | None:
        # Path.expanduser raises for a user that does not exist. Left as it is, such a path is reported as missing.
        return file and Path(os.path.expanduser(file))  # noqa: PTH111

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        open_host = f"host {self.host} is open to other machines; add --api-key, or --allow-anonymous if that is meant"
        in_the_clear = (
            f"on host {self.host}, keys and prompts would cross the network in the clear; "
            "add --tls-cert and --tls-key, or --allow-plaintext if something else encrypts them"
        )
        for wrong, problem in (
            (not (self.is_private or self.api_key or self.allow_anonymous), open_host),
            (self.tls_key and not self.tls_cert, "--tls-key needs --tls-cert"),
            (not (self.is_private or self.tls_cert or self.allow_plaintext), in_the_clear),
            (self.detach and not self.ray_address, "--detach needs --ray-address, such as `auto`"),
            (self.by_role and not self.ray_address, "--by-role needs --ray-address, such as `auto`"),
            (self.gateways > 1 and not self.detach, "more than one gateway needs --detach"),
            (self.draft_model and self.speculation == "off", "--draft-model rules out --speculation off"),
            (
                self.kv_cache_dtype == "fp8" and self.pool_form != "kv",
                f"--kv-cache-dtype fp8 rules out --pool-form {self.pool_form}, whose pool holds no KV cache",
            ),
            (self.require_transport and self.transport == "tcp", "--require-transport rules out --transport tcp"),
        ):
            if wrong:
                raise ValueError(problem)
        return self

    @model_validator(mode="after")
    def _check_adapter_names(self) -> Self:
        for name in self.lora_modules:
            check_adapter_name(name, self)
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        tenants = [tenant for tenant, _ in map(split_key, self.api_key)]
        keys = [key for _, key in map(split_key, self.api_key)]
        keys += [key.get_secret_value() for key in self.operator_key + self.metrics_key]
        if not all(map(KEY.fullmatch, keys)):
            raise ValueError("each API or operator key should be printable ASCII without spaces, and not empty")
        if len(set(keys)) < len(keys):
            raise ValueError("a key is listed twice; each can have only one tenant, or be an operator's")
        if not all(map(TENANT.fullmatch, tenants)) or {"anonymous", "operator"}.intersection(tenants):
            raise ValueError("a tenant should be 1 to 64 of A-Z, a-z, 0-9, _, . and -, and not anonymous or operator")
        return self


def load_settings(flags: dict[str, Any], file: Path | None = None) -> Settings:
    """Merge the settings. A flag overrides an environment variable, which overrides the file."""
    try:
        return Settings(**(_read_file(file) if file else {}) | EnvSettingsSource(Settings)() | flags)
    except ValidationError as error:
        raise SetupError("; ".join(map(_describe, error.errors()))) from None


def keys_from_environment(flags: dict[str, Any]) -> list[str]:
    """Return the variables that supply keys, given these flags. Clients read KVRELAY_API_KEY too."""
    exported = EnvSettingsSource(Settings)()
    return [f"KVRELAY_{name.upper()}" for name in KEY_SETTINGS if name in exported and name not in flags]


def _read_file(file: Path) -> dict[str, Any]:
    try:
        text = file.read_bytes()
        content = yaml.safe_load(text) or {}
    except yaml.MarkedYAMLError as error:  # PyYAML's own message quotes the file, which may hold keys.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r" '[^']{12,}'|(?<=alias) .*|(?<=tag) .*", "", error.problem or "")
        raise SetupError(f"cannot read {file}: line {line}: {problem}") from None
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {file}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{file} must map settings to values, as in `prefill: 2`")
    stated = {str(key).replace("-", "_"): value for key, value in content.items()}
    if unknown := sorted(stated.keys() - Settings.model_fields.keys()):
        raise SetupError(f"{file} sets {unknown[0]}, which is not one of: {', '.join(Settings.model_fields)}")
    # A YAML loader keeps only the last of a repeated key.
    document = yaml.compose(text)
    names = Counter(str(key.value).replace("-", "_") for key, _ in (document.value if document and content else ()))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise SetupError(f"{file} sets {repeated[0]} more than once")
    return stated


def _describe(problem: Any) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return "name a model, as in `kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct`"
    if problem["loc"][0] in KEY_SETTINGS:
        return f"{problem['loc'][0]}: should be text or a list of texts, with no space after a tenant's colon"
    return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}, not {problem['input']!r}"
