"""A batch file's lines as requests: plain prompts, or OpenAI's batch JSONL."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvrelay.cli.reading import NOT_TEXT, UNDECODED, read_lines
from kvrelay.errors import InvalidRequestError

Json = dict[str, Any]

OWN_OPTIONS = ("route", "restore", "codec", "context")
PLAIN_MAX_TOKENS = 256
LONGEST_BODY = 15 << 20
"""A message above the server's limit would end the whole call."""
LIST_PROBE_CHARACTERS = 1 << 16
ROUTE = re.compile(r"(?:^|/)((?:chat/)?completions)/?(?:\?|$)")
"""Services differ in what comes before the route in a line's url: /v1, /v4, /openai/v1, a host, or nothing."""


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: str
    url: str = ""
    body: str = ""
    prompt: str | None = None
    """That of a plain line."""
    problem: str | None = None

    @property
    def digest(self) -> str:
        """Tells whether an earlier run's result answers this very request."""
        return f"batch_req_{sha256(json.dumps([self.custom_id, self.url, self.body]).encode()).hexdigest()[:24]}"


@dataclass(frozen=True)
class Framing:
    """What the command's flags add to each line."""

    options: Json
    chat: bool = False
    system: str | None = None
    prefix: str = ""


class Batch:
    """A file's lines, and which of them have answers. They are kept in a temporary database, so memory stays level."""

    def __init__(self, database: sqlite3.Connection, file: Path, framing: Framing) -> None:
        self._database = database
        self._framing = framing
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
        if self._is_jsonl and (framing.chat or framing.system or framing.prefix):
            raise InvalidRequestError(f"--chat, --system and --prefix are for plain lines, and {file} is JSONL")
        database.executemany("INSERT OR IGNORE INTO ids VALUES (?, ?)", self._ids())

    def find(self, custom_id: str) -> Line | None:
        found = self._texts("WHERE number = (SELECT number FROM ids WHERE custom_id = ?)", json.dumps(custom_id))
        return next((self._line(number, text) for number, text in found), None)

    def mark_answered(self, line: Line) -> bool:
        """Return false if the line was marked already."""
        return bool(self._database.execute("INSERT OR IGNORE INTO answered VALUES (?)", (line.number,)).rowcount)

    def unanswered(self) -> Iterator[Line]:
        for number, text in self._texts("WHERE number NOT IN answered"):
            line = self._line(number, text)
            yield line if line.problem else self._checked(line)

    def _read(self, file: Path) -> Iterator[tuple[int, bytes]]:
        for number, line in enumerate(read_lines(file, strict=False), 1):
            text = line.removesuffix("\n").removeprefix("\N{BOM}")  # Each of several joined files has a mark.
            if text.strip():
                self._is_jsonl = self._is_jsonl or (isinstance(item := _parsed(text), dict) and "body" in item)
                yield number, text.encode(errors="surrogatepass")

    def _texts(self, condition: str = "", *values: str) -> Iterator[tuple[int, str]]:
        for number, text in self._database.execute(f"SELECT * FROM lines {condition} ORDER BY number", values):
            yield number, text.decode(errors="surrogatepass")

    def _is_json_list(self) -> bool:
        """Prompts may start with a bracket too, so this asks whether the file's start parses as a list's would."""
        start = ""
        for _, text in self._texts():
            start += f"{text}\n"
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
        for number, text in self._texts():
            line = self._line(number, text) if self._is_jsonl else Line(number, f"line-{number}")
            if not line.problem:
                yield json.dumps(line.custom_id), number

    def _line(self, number: int, text: str) -> Line:
        if UNDECODED.search(text):
            return Line(number, f"line-{number}", problem=NOT_TEXT)
        return (_openai_line if self._is_jsonl else _plain_line)(number, text, self._framing)

    def _checked(self, line: Line) -> Line:
        [(first,)] = self._database.execute("SELECT number FROM ids WHERE custom_id = ?", (json.dumps(line.custom_id),))
        if first != line.number:
            return Line(line.number, line.custom_id, problem=f"custom_id: line {first} has the same")
        if len(line.body) > LONGEST_BODY:
            return Line(line.number, line.custom_id, problem=f"is longer than {LONGEST_BODY >> 20} MiB as JSON")
        return line


@contextmanager
def open_batch(file: Path, framing: Framing) -> Iterator[Batch]:
    try:
        # An empty name gives a private file that SQLite deletes. gRPC reads the requests from a thread of its own.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            yield Batch(database, file, framing)
    except sqlite3.OperationalError as error:
        raise InvalidRequestError(f"cannot keep a temporary copy of {file}: {error}; TMPDIR says where") from None


def _plain_line(number: int, text: str, framing: Framing) -> Line:
    prompt, system = framing.prefix + text, [{"role": "system", "content": framing.system}] if framing.system else []
    options = {"max_tokens": PLAIN_MAX_TOKENS} | framing.options
    if framing.chat or system:
        url, body = "/v1/chat/completions", {"messages": [*system, {"role": "user", "content": prompt}]}
        return Line(number, f"line-{number}", url, _with_options(body, options), text)
    return Line(number, f"line-{number}", "/v1/completions", _with_options({"prompt": prompt}, options), text)


def _openai_line(number: int, text: str, framing: Framing) -> Line:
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
    if route := ROUTE.search(url):
        url = f"/v1/{route[1]}"
    return Line(number, custom_id, url, _with_options(body, framing.options))


def _with_options(body: Json, options: Json) -> str:
    """The line's own fields beat the flags."""
    own = {name: value for name, value in options.items() if name in OWN_OPTIONS}
    merged = {name: value for name, value in options.items() if name not in OWN_OPTIONS} | body
    if own and isinstance(stated := body.get("kvrelay") or {}, dict):
        merged["kvrelay"] = own | stated
    return json.dumps(merged, sort_keys=True)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
