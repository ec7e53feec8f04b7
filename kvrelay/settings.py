"""The settings of `kvrelay serve`. Each is defined once here, as a flag, a YAML key and a variable."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from kvrelay.errors import SetupError
from kvrelay.units import parse_rate, parse_seconds

DEFAULT_HOST = "127.0.0.1"
DEFAULT_GRPC_PORT = 50051
DEFAULT_ADDRESS = f"{DEFAULT_HOST}:{DEFAULT_GRPC_PORT}"


SLOWEST_LINK_BYTES_PER_S = 125_000
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]


def link_rate(text: object) -> float:
    if (rate := parse_rate(text)) < SLOWEST_LINK_BYTES_PER_S:
        raise ValueError("should be at least 1Mbit, below which a link looks dead")
    return rate


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KVRELAY_", env_ignore_empty=True, extra="forbid", frozen=True, coerce_numbers_to_str=True
    )

    model: str = Field(min_length=1, description="A model's name on the Hugging Face hub, or its folder.")
    prefill: int = Field(1, ge=0, description="Prefill workers. With 0, decode workers compute their own prompts.")
    decode: int = Field(1, ge=1, description="Decode workers.")
    host: str = Field(DEFAULT_HOST, min_length=1, description="The address to take requests on.")
    grpc_port: int = Field(DEFAULT_GRPC_PORT, ge=0, le=65535, description="The gRPC port; 0 picks a free one.")
    http_port: int = Field(8000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    allow_anonymous: bool = Field(False, description="Listen beyond loopback although callers are not checked.")
    ray_address: str | None = Field(None, description="Run the workers on this Ray cluster, not on a private one.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto is cuda if the cluster has a GPU.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="auto is bfloat16 wherever that is fast."
    )
    kernels: Literal["auto", "avx512-bf16", "avx2", "reference"] = Field(
        "auto", description="auto is the fastest set that runs on each worker."
    )
    transport: Literal["auto", "tcp"] = Field("auto", description="auto is UCX, or TCP where UCX is missing.")
    max_model_len: int | None = Field(None, ge=2, description="A limit on prompt plus answer, below the model's.")
    pool_tokens: int | None = Field(None, ge=2, description="Tokens of state that each worker can hold.")
    link_limit: Annotated[float, BeforeValidator(link_rate)] | None = Field(
        None, description="The fastest that each worker may send state, such as 200Mbit."
    )
    ttft_slo: Seconds | None = Field(None, description="A target for the wait for the first token, such as 2s.")
    tpot_slo: Seconds | None = Field(None, description="A target for the time between tokens, such as 50ms.")
    served_model_name: str | None = Field(None, description="The model's name in requests, if not MODEL.")

    @model_validator(mode="after")
    def _stay_private_unless_told(self) -> Self:
        if not (self.allow_anonymous or _is_loopback(self.host)):
            raise ValueError(f"host {self.host} is open to other machines; add --allow-anonymous if that is meant")
        return self


def load_settings(flags: dict[str, Any], file: Path | None = None) -> Settings:
    """A flag beats a variable, which beats the file."""
    try:
        return Settings(**(_read_file(file) if file else {}) | EnvSettingsSource(Settings)() | flags)
    except ValidationError as error:
        raise SetupError("; ".join(map(_describe, error.errors()))) from error


def _read_file(file: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {file}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{file} must map settings to values, as in `prefill: 2`")
    stated = {str(key).replace("-", "_"): value for key, value in content.items()}
    if unknown := sorted(stated.keys() - Settings.model_fields.keys()):
        raise SetupError(f"{file} sets {unknown[0]}, which is not one of: {', '.join(Settings.model_fields)}")
    return stated


def _describe(problem: Any) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return "name a model, as in `kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct`"
    return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}, not {problem['input']!r}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
