"""Writes a batch's results as JSONL in OpenAI's format. A resumed run reads that file to see what is left to do."""

import fcntl
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from kvrelay.cli.batch_lines import Batch, Json, Line
from kvrelay.cli.reading import read_lines
from kvrelay.errors import InvalidRequestError
from kvrelay.terminal import escape_controls

ROW_START = '{"id": "batch_req_'


class Results:
    def __init__(self, file: IO[bytes], path: Path, allow_mixed_weights: bool) -> None:
        self.answers = 0
        self.truncated_answers = 0
        """This counts the `answers` that ended at their length limit."""
        self._file = file
        self._path = path
        self._allow_mixed_weights = allow_mixed_weights
        self._weights: set[str] = set()
        self._adapter_versions: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, line: Line, body: Json | None = None, error: Json | None = None) -> None:
        row: Json = {"id": line.digest, "custom_id": line.custom_id, "line": line.number}
        if body:
            self.check_weights(body["kvrelay"]["weights_version"])  # An update may come in the middle of a run.
            if adapter := body["kvrelay"].get("adapter"):
                self.check_adapter(adapter, body["kvrelay"]["adapter_version"])
            self._count(body)
        if line.prompt is not None and body:
            row |= {"prompt": line.prompt} | _summary(body["choices"][0])
        response = body and {"status_code": 200, "request_id": body["kvrelay"]["request_id"], "body": body}
        self._write(json.dumps(row | {"response": response, "error": error}, ensure_ascii=False))
        self._file.flush()

    def keep_earlier_answers(self, batch: Batch) -> None:
        """Copy the answers from the old file. Errors are dropped, to be tried again, as is a row that was cut short."""
        for number, raw in enumerate(read_lines(self._path, errors="surrogateescape"), 1):
            text = raw.rstrip("\0").removesuffix("\n")  # A power cut can leave zeros.
            try:
                row: Any = json.loads(text)
                if row["error"] is not None and text.startswith(ROW_START):
                    continue
                if (line := batch.find(row["custom_id"])) and line.digest == row["id"]:
                    if batch.mark_answered(line):
                        self._count(row["response"]["body"])
                        self._write(text)
                    continue
            except (ValueError, TypeError, KeyError, RecursionError):
                if not text.strip() or (not raw.endswith("\n") and ROW_START.startswith(text[: len(ROW_START)])):
                    continue
            raise InvalidRequestError(
                f"line {number} of {self._path} is no answer to this batch with these flags and this context; "
                "delete the file, or name another --output"
            )

    def check_weights(self, version: str) -> None:
        self._check_version("weights", self._weights, version)

    def check_adapter(self, name: str, version: str) -> None:
        self._check_version(f"the adapter {name} at", self._adapter_versions[name], version)

    def _check_version(self, subject: str, earlier: set[str], version: str) -> None:
        if (others := earlier - {version}) and not self._allow_mixed_weights:
            raise InvalidRequestError(
                f"{self._path} has answers from {subject} {', '.join(sorted(others))}, and the server has {version}; "
                "name another --output, or pass --allow-mixed-weights to go on in this one"
            )

    def _count(self, body: Json) -> None:
        self.answers += 1
        if any(choice["finish_reason"] == "length" for choice in body["choices"]):
            self.truncated_answers += 1
        self._weights.add(body["kvrelay"]["weights_version"])
        if adapter := body["kvrelay"].get("adapter"):
            self._adapter_versions[adapter].add(body["kvrelay"]["adapter_version"])

    def _write(self, row: str) -> None:
        self._file.write(escape_controls(row, self._file).encode(errors="backslashreplace") + b"\n")


@contextmanager
def open_results(path: Path, batch: Batch, weights_version: str, allow_mixed_weights: bool) -> Iterator[Results]:
    """Open the output to resume after its earlier answers. If it is refused, it is left as it was."""
    try:
        with ExitStack() as files:
            old = files.enter_context(path.open("ab"))
            if not path.is_file():  # A pipe or a terminal has nothing to resume.
                yield Results(old, path, allow_mixed_weights)
                return
            _lock(old, path)
            with ExitStack() as unless_replaced:
                descriptor, partial = tempfile.mkstemp(".partial", "kvrelay-", path.resolve().parent)
                unless_replaced.callback(os.unlink, partial)
                file = files.enter_context(os.fdopen(descriptor, "wb"))
                _lock(file, path)
                os.fchmod(descriptor, path.stat().st_mode)
                results = Results(file, path, allow_mixed_weights)
                results.keep_earlier_answers(batch)
                results.check_weights(weights_version)
                file.flush()
                os.fsync(descriptor)
                Path(partial).replace(path.resolve())
                unless_replaced.pop_all()
            yield results
    except OSError as error:
        raise InvalidRequestError(
            f"cannot write {path}: {error.strerror}; what it holds is kept for the next run"
        ) from None


def _summary(choice: Json) -> Json:
    """Return the fields that a plain line's row has beside the whole response."""
    message = choice.get("message") or {"content": choice["text"]}
    extras = {name: message[name] for name in ("reasoning", "tool_calls") if message.get(name)}
    return {"text": message["content"] or "", **extras, "finish_reason": choice["finish_reason"]}


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidRequestError(f"another batch is writing {path}") from None
