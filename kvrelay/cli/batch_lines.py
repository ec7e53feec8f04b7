"""Turns a batch file's lines into requests. The file holds plain prompts or OpenAI's batch JSONL."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvrelay.cli.reading import NOT_TEXT, read_lines
from kvrelay.errors import InvalidRequestError

Json = dict[str, Any]

KVRELAY_OPTIONS = ("route", "restore", "codec", "context")
PLAIN_MAX_TOKENS = 256
MAX_BODY_BYTES = 15 << 20
"""A message above the server's limit would end the whole call."""
LIST_PROBE_CHARACTERS = 1 << 16
ENDPOINT = re.compile(r"(?:^|/)((?:chat/)?completions)/?(?:\?|$)")
"""Services differ in what comes before the endpoint in a line's url: /v1, /v4, /openai/v1, a host, or nothing."""


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: str
    url: str = ""
    body: str = ""
    prompt: str | None = None
    """The text of a plain line. It is None for JSONL."""
    problem: str | None = None
    context_hash: str = ""
    """This tells apart the contents that the body's context may have had. It is empty if only one is possible."""

    @property
    def digest(self) -> str:
        """A hash of the request, which shows whether an earlier run's result answers it."""
        request = json.dumps([self.custom_id, self.url, self.body]) + self.context_hash
        return f"batch_req_{sha256(request.encode()).hexdigest()[:24]}"

    def body_on(self, context: str | None) -> str:
        """Return the body to send. `context` is the id of the context that was made for this run, if one was."""
        return _with_options(json.loads(self.body), {"context": context}) if context else self.body


@dataclass(frozen=True)
class LineDefaults:
    """What the command's flags add to each line."""

    options: Json
    chat: bool = False
    system: str | None = None
    prefix: str = ""
    shared_is_context: bool = False
    """Whether the system message and the prefix are left out of each line, because a context has them."""


class Batch:
    """A file's lines, and which of them have answers. They are kept in a temporary database to bound memory."""

    def __init__(self, database: sqlite3.Connection, file: Path, defaults: LineDefaults) -> None:
        self.context_hash = ""
        """Set this before any line is read."""
        self._database = database
        self._defaults = defaults
        self._is_jsonl = file.suffix.lower() in (".jsonl", ".ndjson", ".json")
        database.execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, text BLOB)")
        # Each custom_id belongs to the first good line that has it.
        database.execute("CREATE TABLE ids (custom_id TEXT PRIMARY KEY, number INTEGER)")
        database.execute("CREATE TABLE answered (number INTEGER PRIMARY KEY)")
        self.size = database.executemany("INSERT INTO lines VALUES (?, ?)", self._read(file)).rowcount
        if not self.size:
            raise InvalidRequestError(f"{file} has no prompts")
        if self._is_json_list():
            raise InvalidRequestError(f"{file} is a JSON list; a batch has a prompt or a JSON object on each line")
        if self._is_jsonl and (defaults.chat or defaults.system or defaults.prefix):
            raise InvalidRequestError(f"--chat, --system and --prefix are for plain lines, and {file} is JSONL")
        database.executemany("INSERT OR IGNORE INTO ids VALUES (?, ?)", self._ids())

    def find(self, custom_id: str) -> Line | None:
        found = self._rows("WHERE number = (SELECT number FROM ids WHERE custom_id = ?)", json.dumps(custom_id))
        return next((self._line(number, data) for number, data in found), None)

    def mark_answered(self, line: Line) -> bool:
        """Return false if the line was marked already."""
        return bool(self._database.execute("INSERT OR IGNORE INTO answered VALUES (?)", (line.number,)).rowcount)

    def unanswered(self) -> Iterator[Line]:
        for number, data in self._rows("WHERE number NOT IN answered"):
            line = self._line(number, data)
            yield line if line.problem else self._checked(line)

    def _read(self, file: Path) -> Iterator[tuple[int, bytes]]:
        # Undecodable bytes are kept, so that they fail only their own line.
        for number, line in enumerate(read_lines(file, errors="surrogateescape"), 1):
            text = line.removesuffix("\n").removeprefix("\N{BOM}")  # Concatenated files have a BOM each.
            if text.strip():
                self._is_jsonl = self._is_jsonl or _has_body(text)
                yield number, text.encode(errors="surrogatepass")

    def _rows(self, condition: str = "", *values: str) -> Iterator[tuple[int, bytes]]:
        return self._database.execute(f"SELECT * FROM lines {condition} ORDER BY number", values)

    def _is_json_list(self) -> bool:
        """Return whether the file's start parses as a JSON list. A bracket is not enough: prompts may have one."""
        start = ""
        for _, data in self._rows():
            start += data.decode(errors="replace") + "\n"
            if not start.lstrip().startswith("["):
                return False
            if len(start) > LIST_PROBE_CHARACTERS:
                break
        try:
            json.loads(start)
        except (ValueError, RecursionError) as error:
            return isinstance(error, json.JSONDecodeError) and error.pos == len(start) > LIST_PROBE_CHARACTERS
        return True

    def _ids(self) -> Iterator[tuple[str, int]]:
        for number, data in self._rows():
            line = self._line(number, data) if self._is_jsonl else Line(number, f"line-{number}")
            if not line.problem:
                yield json.dumps(line.custom_id), number

    def _line(self, number: int, data: bytes) -> Line:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return Line(number, f"line-{number}", problem=NOT_TEXT)
        line = (_openai_line if self._is_jsonl else _plain_line)(number, text, self._defaults)
        return replace(line, context_hash=self.context_hash)

    def _checked(self, line: Line) -> Line:
        [(first,)] = self._database.execute("SELECT number FROM ids WHERE custom_id = ?", (json.dumps(line.custom_id),))
        if first != line.number:
            return Line(line.number, line.custom_id, problem=f"custom_id: line {first} has the same")
        if len(line.body) > MAX_BODY_BYTES:
            return Line(line.number, line.custom_id, problem=f"is longer than {MAX_BODY_BYTES >> 20} MiB as JSON")
        return line


@contextmanager
def open_batch(file: Path, defaults: LineDefaults) -> Iterator[Batch]:
    try:
        # An empty name gives a private file that SQLite deletes. gRPC reads the requests from a thread of its own.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            yield Batch(database, file, defaults)
    except sqlite3.OperationalError as error:
        raise InvalidRequestError(f"cannot keep a temporary copy of {file}: {error}; TMPDIR says where") from None


def _plain_line(number: int, text: str, defaults: LineDefaults) -> Line:
    if defaults.shared_is_context:
        defaults = LineDefaults(defaults.options, chat=defaults.chat or bool(defaults.system))
    prompt = defaults.prefix + text
    system = [{"role": "system", "content": defaults.system}] if defaults.system else []
    options = {"max_tokens": PLAIN_MAX_TOKENS} | defaults.options
    if defaults.chat or system:
        body = {"messages": [*system, {"role": "user", "content": prompt}]}
        return Line(number, f"line-{number}", "/v1/chat/completions", _with_options(body, options), text)
    return Line(number, f"line-{number}", "/v1/completions", _with_options({"prompt": prompt}, options), text)


def _openai_line(number: int, text: str, defaults: LineDefaults) -> Line:
    name = f"line-{number}"
    try:
        item = json.loads(text)
    except (ValueError, RecursionError) as error:
        where = f": {error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        return Line(number, name, problem=f"is not JSON{where}")
    if not (isinstance(item, dict) and isinstance(body := item.get("body"), dict)):
        return Line(number, name, problem="should be an object with a `body` object, as in OpenAI's batch format")
    if not isinstance(custom_id := item.get("custom_id", name), str):
        return Line(number, name, problem=f"custom_id: should be text, not {custom_id!r:.80}")
    url = item.get("url", "/v1/chat/completions" if "messages" in body else "/v1/completions")
    if item.get("method", "POST") not in ("POST", "post") or not (isinstance(url, str) and url.isascii()):
        return Line(number, custom_id, problem="should have the method POST, and a url such as /v1/chat/completions")
    if endpoint := ENDPOINT.search(url):
        url = f"/v1/{endpoint[1]}"
    return Line(number, custom_id, url, _with_options(body, defaults.options))


def _with_options(body: Json, options: Json) -> str:
    """Return the body as JSON, with the flags' options added. The line's own fields take precedence."""
    extensions = {name: value for name, value in options.items() if name in KVRELAY_OPTIONS}
    merged = {name: value for name, value in options.items() if name not in KVRELAY_OPTIONS} | body
    if extensions and isinstance(stated := body.get("kvrelay") or {}, dict):
        merged["kvrelay"] = extensions | stated
    return json.dumps(merged, sort_keys=True)


def _has_body(text: str) -> bool:
    try:
        item = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(item, dict) and "body" in item
