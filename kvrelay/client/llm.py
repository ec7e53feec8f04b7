"""`LLM`, a client that runs a server of its own, for scripts and notebooks."""

import os
import secrets
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Unpack, overload

from kvrelay.client.connection import batch_result
from kvrelay.client.requests import Options, Prompt, batch_requests
from kvrelay.client.sync_client import Client
from kvrelay.errors import KvrelayError, UnavailableError, invalid
from kvrelay.progress import can_draw_bars, showing_progress
from kvrelay.results import Completion


class BatchError(KvrelayError):
    """Some prompts of a list got no answer. The others' answers are in `completions`."""

    completions: list[Completion | None]
    """The answers in the order of the prompts, with None for each that failed."""
    errors: dict[int, KvrelayError]
    """The error of each prompt that failed, by the prompt's index."""


class LLM(Client):
    """Starts a private server for `model`, and is its client. `settings` are those of `kvrelay serve`.

    The server ends when this is closed or garbage collected, or when this process ends in any way.
    `progress=False` turns off the start-up messages and the progress bars.
    """

    address: str
    """The server's gRPC address, for an `AsyncClient`."""
    url: str
    """The server's HTTP address."""
    api_key: str
    """The key that other clients must send. It is an operator's key."""

    def __init__(self, model: str | os.PathLike[str], *, progress: bool = True, **settings: Any) -> None:
        # The settings are slow to import, and `Client` and the client commands do not need them.
        from kvrelay.client.llm_settings import private_settings
        from kvrelay.client.server_process import ServerProcess

        if not isinstance(model, str | os.PathLike):
            raise invalid("model", f"should be a name on the hub or a folder, not {type(model).__name__}")
        self.api_key = secrets.token_hex(32)
        checked = private_settings(os.fspath(model), settings, self.api_key)
        self._progress = progress
        server = ServerProcess(progress)
        self._stop_server = weakref.finalize(self, server.stop)
        try:
            self.address, self.url = server.start(checked)
            super().__init__(self.address, api_key=self.api_key)
        except BaseException:
            self._stop_server()
            raise

    # A str is also an iterable of prompts to a type checker, so the order of the overloads matters.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion: ...

    @overload
    def generate(
        self, prompt: Iterable[Prompt], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...

    def generate(
        self, prompt: Prompt | Iterable[Prompt], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """Answer one prompt, or a list of prompts in order. A list of token ids or of messages is one prompt.

        For a list, `seed` may be a list with a seed for each prompt, and `timeout` covers all of them.
        If a prompt fails, the others still run, and a `BatchError` then holds their answers.
        """
        given = _as_list(prompt)
        if _is_list_of_prompts(given):
            return self._generate_all(given, timeout, options)
        return super().generate(given, timeout=timeout, **options)

    def stop(self, *, timeout: float | None = None) -> None:
        """Do the same as `close`."""
        self.close()

    def close(self) -> None:
        """Cancel the running calls, and return once the server's processes have ended."""
        try:
            super().close()
        finally:
            self._stop_server()

    def _call_options(self, timeout: float | None) -> dict[str, Any]:
        if not self._stop_server.alive:
            raise UnavailableError("this LLM has been closed")
        return super()._call_options(timeout)

    def _generate_all(self, prompts: list[Prompt], timeout: float | None, options: Options) -> list[Completion]:
        requests = batch_requests(prompts, options)
        completions: dict[int, Completion] = {}
        errors: dict[int, KvrelayError] = {}
        with ExitStack() as stack:
            call = stack.enter_context(self._streaming(self._inference.GenerateBatch, iter(requests), timeout))
            draws = prompts and self._progress and can_draw_bars()
            show = stack.enter_context(showing_progress("prompts")) if draws else lambda done, total: None
            show(0, len(prompts))
            try:
                with self._translated_errors():
                    for result in map(batch_result, call):
                        if result.completion:
                            completions[result.index] = result.completion
                        elif result.error:
                            errors[result.index] = result.error
                        show(len(completions) + len(errors), len(prompts))
            except KvrelayError as error:
                errors = {index: error for index in range(len(prompts)) if index not in completions} | errors
        if errors:
            raise _batch_error(completions, errors) from errors[min(errors)]
        return [completions[index] for index in range(len(prompts))]


def _as_list(prompt: Any) -> Any:
    """Return an array, a tensor or any other iterable as a list. `Client.generate` judges everything else."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    if isinstance(prompt, str | bytes | Mapping) or not isinstance(prompt, Iterable):
        return prompt
    return list(prompt)


def _is_list_of_prompts(given: object) -> bool:
    if not isinstance(given, list):
        return False
    return not given or isinstance(given[0], Sequence) or getattr(given[0], "ndim", 0) > 0


def _batch_error(completions: dict[int, Completion], errors: dict[int, KvrelayError]) -> BatchError:
    total = len(completions) + len(errors)
    first = min(errors)
    error = BatchError(
        f"{len(errors)} of {total} prompts failed, and this error's `completions` has the others' answers; "
        f"prompt {first}: {errors[first]}"
    )
    error.completions = [completions.get(index) for index in range(total)]
    error.errors = dict(sorted(errors.items()))
    return error
