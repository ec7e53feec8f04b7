"""The formats in which a call's arguments are JSON. The arguments are streamed exactly as the model wrote them."""

import json
import re
from collections.abc import Iterable
from functools import partial

from kvrelay.api.formats.calls import (
    CLOSE_TOOL_CALL,
    NAME_RUN,
    OPEN_TOOL_CALL,
    CallFormat,
    drop_markup,
    is_name,
    read_arguments,
    read_omitted_arguments,
)
from kvrelay.api.formats.lark import SPACE, LarkWriter, one_of
from kvrelay.api.formats.parser import Parts, mistral_id
from kvrelay.api.formats.reader import WHITESPACE, Markers, Reader, Reading, read_object, read_string
from kvrelay.api.formats.tools import OfferedTool
from kvrelay.api.grammars import quoted

ARGUMENT_KEYS = ('"arguments"', '"parameters"')
CALL_KEYS = ('"name"', '"id"', '"type"', *ARGUMENT_KEYS)
MISTRAL_ID = "/[A-Za-z0-9]{9}/"


class Hermes(CallFormat):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, which is the general form too."""

    signature = re.compile(OPEN_TOOL_CALL + r"""\s*\{\s*["'](name|arguments)["']""")
    openers = (OPEN_TOOL_CALL,)
    markers = (OPEN_TOOL_CALL, CLOSE_TOOL_CALL)

    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        if (yield from _read_call_object(reader, parts, self.markers)):
            yield from drop_markup(reader, CLOSE_TOOL_CALL)

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        start = _object_start(lark, self.use.allowed, "arguments")
        call = lark.rule(" ".join([start, lark.terminal(f"{_spaced('}')} {SPACE}"), lark.marker(CLOSE_TOOL_CALL)]))
        return {OPEN_TOOL_CALL: self.repeated(call, rf"/\n{{1,2}}/? {lark.marker(OPEN_TOOL_CALL)}")}


class Llama(CallFormat):
    """`{"name": ..., "parameters": ...}`, after `<|python_tag|>` or at the start of the answer."""

    OPEN = "<|python_tag|>"
    KIND = ('"type"', ":", '"function"', ",")
    """Llama 3.2 often writes this before the name."""
    signature = re.compile(r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe", "parameters"')
    openers = markers = (OPEN,)
    stop_markers = ("<|eom_id|>",)

    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        if (yield from _read_call_object(reader, parts, self.markers)):
            yield from self._read_further_calls(reader, parts)

    def read_unmarked(self, reader: Reader, parts: Parts) -> Reading[None]:
        if (yield from self._read_known_call(reader, parts)):
            yield from self._read_further_calls(reader, parts)

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        # Llama's templates refuse a turn with several calls, so the grammar allows one.
        start = _object_start(lark, self.use.allowed, "parameters", f"({_spaced(*self.KIND)})?")
        return {self.OPEN: lark.rule(f"{start} {lark.terminal(_spaced('}'))}")}

    def unmarked_start(self) -> str:
        spaced = partial(_spaced, space=r"/[ \t\r\n]*/")
        return " ".join([spaced("{"), f"({spaced(*self.KIND)})?", spaced('"name"', ":", '"')])

    def after_unmarked_start(self, lark: LarkWriter) -> list[str]:
        names = {tool.name: quoted(f'{tool.name}"') for tool in self.use.offered}
        end = lark.terminal(_spaced("}"))
        calls = [f"{names[tool.name]} {_after_name(lark, tool, 'parameters')} {end}" for tool in self.use.allowed]
        return [lark.text(self.openers, not_starting=names.values()), *calls]

    def _read_known_call(self, reader: Reader, parts: Parts) -> Reading[bool]:
        """Read a call that has no opener. JSON that does not start with a tool's name and arguments is an answer."""
        if not (yield from reader.take_spaced("{")):
            return False
        if (yield from reader.take_spaced(self.KIND[0])) and not (yield from _take_all(reader, *self.KIND[1:])):
            return False
        if not (yield from _take_all(reader, '"name"', ":", '"')):
            return False
        name = yield from reader.take_run(NAME_RUN)
        if not (yield from reader.take('"')) or all(name != tool.name for tool in self.use.offered):
            return False
        if not (yield from reader.take_spaced(",")):
            return False
        yield from reader.take_run(WHITESPACE)
        if not (yield from reader.peek(*ARGUMENT_KEYS)):
            return False
        return (yield from _read_call_members(name, reader, parts, self.markers))

    def _read_further_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        while True:
            yield from reader.take_spaced(";", ",")
            if not (yield from self._read_known_call(reader, parts)):
                return


class Mistral(CallFormat):
    """`[TOOL_CALLS]name[ARGS]{...}`. The parser also reads the older list of calls."""

    OPEN, ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
    signature = re.compile(r"\[TOOL_CALLS\] ?probe ?(\[CALL_ID\] ?\w+)?\[ARGS\]")
    openers = (OPEN,)
    markers = (OPEN, ID, ARGUMENTS)
    new_id = staticmethod(mistral_id)

    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.take_run(WHITESPACE)
        if (yield from reader.peek(*self.markers)):
            return
        if (yield from reader.take("[")):
            while (yield from _read_call_object(reader, parts, self.markers)):
                if (yield from drop_markup(reader, ",", "]")) != ",":
                    return
            return
        name = yield from reader.take_run(NAME_RUN)
        if (yield from reader.take_spaced(self.ID)):
            yield from reader.take_run(NAME_RUN)
        has_marker = yield from reader.take(self.ARGUMENTS)
        if has_marker and (yield from read_omitted_arguments(name, reader, parts, self.openers)):
            return
        yield from read_arguments(name, reader, parts, self.markers)

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        call_id = f"({lark.marker(self.ID)} {MISTRAL_ID})?" if lark.is_token(self.ID) else ""
        between = f"{call_id} {lark.marker(self.ARGUMENTS)}"
        call = lark.rule(one_of(f"{quoted(tool.name)} {between} {_arguments(lark, tool)}" for tool in self.use.allowed))
        return {self.OPEN: self.repeated(call, lark.marker(self.OPEN))}


class MistralList(Mistral):
    """`[TOOL_CALLS][{"name": ..., "arguments": ..., "id": ...}, ...]`."""

    signature = re.compile(r"\[TOOL_CALLS\] ?\[\{")

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        start = _object_start(lark, self.use.allowed, "arguments")
        quote = quoted('"')
        call_id = _spaced(",", '"id"', ":", '"') + f" {MISTRAL_ID} {quote}"
        end = lark.terminal(f"({call_id})? {_spaced('}')}")
        calls = self.repeated(lark.rule(f"{start} {end}"), lark.terminal(_spaced(",")))
        return {self.OPEN: f"{lark.terminal(_spaced('['))} {calls} {lark.terminal(_spaced(']'))}"}


def _deepseek_marker(words: str) -> str:
    bar, low_line = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', low_line)}{bar}>"


class DeepSeek(CallFormat):
    """DeepSeek V3.1's name, separator and arguments, between markers. The parser also reads the form of V3."""

    OPEN, CLOSE = _deepseek_marker("tool calls begin"), _deepseek_marker("tool calls end")
    OPEN_CALL, CLOSE_CALL = _deepseek_marker("tool call begin"), _deepseek_marker("tool call end")
    SEPARATOR = _deepseek_marker("tool sep")
    signature = re.compile(f"{OPEN_CALL}probe{SEPARATOR}")
    openers = (OPEN,)
    markers = (OPEN, CLOSE, OPEN_CALL, CLOSE_CALL, SEPARATOR)

    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        while (yield from reader.take_spaced(self.OPEN_CALL)):
            name = yield from reader.take_run(NAME_RUN)
            if not (yield from reader.take(self.SEPARATOR)):
                return
            if name == "function":
                name = (yield from reader.take_run(NAME_RUN)) or name
            yield from reader.take_spaced("```json")
            is_omitted = yield from read_omitted_arguments(
                name, reader, parts, (self.CLOSE_CALL, f"```{self.CLOSE_CALL}")
            )
            if not is_omitted and not (yield from read_arguments(name, reader, parts, ("```", *self.markers))):
                return
            yield from drop_markup(reader, "```")
            yield from drop_markup(reader, self.CLOSE_CALL)
            if (yield from drop_markup(reader, self.CLOSE)):
                return

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        bodies = one_of(self._body(lark, tool) for tool in self.use.allowed)
        call = lark.rule(f"{lark.marker(self.OPEN_CALL)} {bodies} {lark.marker(self.CLOSE_CALL)}")
        return {self.OPEN: self.repeated(call, r'"\n"?') + " " + lark.marker(self.CLOSE)}

    def _body(self, lark: LarkWriter, tool: OfferedTool) -> str:
        return f"{quoted(tool.name)} {lark.marker(self.SEPARATOR)} {_arguments(lark, tool)}"


class DeepSeekFenced(DeepSeek):
    """The form of DeepSeek V3 and R1, in which the arguments are in a Markdown code block."""

    signature = re.compile(f"{DeepSeek.OPEN_CALL}function{DeepSeek.SEPARATOR}probe")

    def _body(self, lark: LarkWriter, tool: OfferedTool) -> str:
        before, after = quoted(f"{tool.name}\n```json\n"), quoted("\n```")
        return f'"function" {lark.marker(self.SEPARATOR)} {before} {_arguments(lark, tool)} {after}'


def _arguments(lark: LarkWriter, tool: OfferedTool) -> str:
    return lark.json(tool.grammar_schema, tool.field)


def _spaced(*words: str, space: str = SPACE) -> str:
    return " ".join(f"{space} {quoted(word)}" for word in words)


def _object_start(lark: LarkWriter, tools: Iterable[OfferedTool], key: str, before_name: str = "") -> str:
    """Return an expression for a call's JSON object, up to the end of its arguments.

    The tools share the terminals that have whitespace. One for each of hundreds of tools would exhaust the lexer.
    """
    head = lark.terminal(" ".join([_spaced("{"), before_name, _spaced('"name"', ":"), SPACE]))
    return f"{head} " + one_of(quoted(f'"{tool.name}"') + " " + _after_name(lark, tool, key) for tool in tools)


def _after_name(lark: LarkWriter, tool: OfferedTool, key: str) -> str:
    before_arguments = _spaced(",", f'"{key}"', ":") + f" {SPACE}"
    return f"{lark.terminal(before_arguments)} {_arguments(lark, tool)}"


def _take_all(reader: Reader, *words: str) -> Reading[bool]:
    for word in words:
        if not (yield from reader.take_spaced(word)):
            return False
    return True


def _read_call_object(reader: Reader, parts: Parts, markers: Markers) -> Reading[bool]:
    """Read a JSON object with a call's name and arguments, in either order. Return whether it held a call."""
    if not (yield from reader.take_spaced("{")):
        return False
    return (yield from _read_call_members("", reader, parts, markers))


def _read_call_members(name: str, reader: Reader, parts: Parts, markers: Markers) -> Reading[bool]:
    """Read the rest of a call's object, from one of its keys. `name` is "" unless the name has been read."""
    arguments, opened = "{}", False
    while (key := (yield from reader.take_spaced(*CALL_KEYS))) and (yield from reader.take_spaced(":")):
        if key in ARGUMENT_KEYS and opened:
            break
        if key in ARGUMENT_KEYS and (yield from read_arguments(name, reader, parts, markers)):
            opened = True
        elif (value := (yield from _take_value(reader, markers))) is None:
            break
        elif key in ARGUMENT_KEYS:
            arguments = _as_arguments(value)
        elif key == '"name"':
            name = _unquoted(value)
        end = yield from reader.take_spaced(",", "}")
        if end == "}" and not opened and is_name(name) and arguments:
            parts.open_call(name)
            parts.arguments(arguments)
            opened = True
        if end == "}" and opened:
            reader.drop()
        if end != ",":
            break
    return opened


def _take_value(reader: Reader, markers: Markers) -> Reading[str | None]:
    """Read and hold a JSON string, object or null, and return its text. Return None for anything else."""
    pieces: list[str] = []
    if (yield from reader.take_spaced("null")):
        return "null"
    start = yield from reader.peek('"', "{")
    if start == '"':
        yield from read_string(reader, pieces.append)
    elif start == "{":
        yield from read_object(reader, pieces.append, markers)
    reader.hold(value := "".join(pieces))
    return value or None


def _unquoted(value: str) -> str:
    """Return the text of a JSON string, or "" if the value is not one. Half of a surrogate pair becomes "?"."""
    try:
        text: str = json.loads(value) if value.startswith('"') else ""
    except ValueError:
        return ""
    return text.encode(errors="replace").decode()


def _as_arguments(value: str) -> str:
    """Return the arguments that a value stands for, or "". Some models put them in a string, or leave them empty."""
    if value in ("null", '""'):
        return "{}"
    text = _unquoted(value).strip() or value
    return text if text.startswith("{") else ""
