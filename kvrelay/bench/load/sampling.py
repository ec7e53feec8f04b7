"""The sampling of a benchmark's requests, and how to ask each server for exactly that."""

from dataclasses import asdict, dataclass
from typing import Any

NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. The names are keys in saved JSON."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    def options(self) -> dict[str, Any]:
        """Return every sampling option, since a server fills any that is left out from its own or the model's."""
        return asdict(self) | NO_PENALTIES

    def openai_fields(self, owner: str | None) -> dict[str, Any]:
        """Return the options as fields of a request to the server that gives `owner` as its model's `owned_by`."""
        fields = self.options()
        if owner == "llamacpp":
            # llama.cpp applies the temperature last by default, so top-p would keep other tokens than elsewhere.
            # llama.cpp runs only the samplers that are listed, which also turns off its penalties.
            fields["samplers"] = ["temperature", "top_k", "top_p", "min_p"]
        if owner in ("sglang", "vllm"):
            fields["top_k"] = self.top_k or -1  # SGLang and older releases of vLLM refuse 0.
        return fields

    def __str__(self) -> str:
        if not self.temperature:
            return "greedy"
        filters = (
            f"top-p {self.top_p:g}, top-k {self.top_k or 'off'}, min-p {f'{self.min_p:g}' if self.min_p else 'off'}"
        )
        return f"temperature {self.temperature:g}, {filters}"


GREEDY = Sampling()
