"""The format of Qwen3-Coder and Qwen3.5, in which each argument is an XML element. The parser turns them into JSON."""

import json
import re
from typing import Any

from kvrelay.api.formats import xml_parameters
from kvrelay.api.formats.calls import CLOSE_TOOL_CALL, NAME_RUN, OPEN_TOOL_CALL, CallFormat, drop_markup, is_name
from kvrelay.api.formats.lark import LarkWriter, one_of
from kvrelay.api.formats.parser import Parts
from kvrelay.api.formats.reader import Reader, Reading, Sink
from kvrelay.api.formats.tools import OfferedTool, ToolUse
from kvrelay.api.formats.xml_parameters import Parameter
from kvrelay.api.grammars import quoted

OPEN_FUNCTION, CLOSE_FUNCTION = "<function=", "</function>"
OPEN_PARAMETER, CLOSE_PARAMETER = "<parameter=", "</parameter>"
AFTER_VALUE = (OPEN_PARAMETER, CLOSE_FUNCTION, CLOSE_TOOL_CALL, OPEN_TOOL_CALL)
KEY_RUN = re.compile(r"[^<>\n]*")
ANY_KEY = rf"{OPEN_PARAMETER}[^<>\n]{{1,128}}>"

POSSIBLE_ENDS = (CLOSE_PARAMETER, f"\n{CLOSE_PARAMETER}", f"\n{OPEN_PARAMETER}", f"\n{CLOSE_FUNCTION}")
"""A value can end only at one of these. One of the patterns below decides whether it does, and matches what to drop."""
ENFORCED_END = re.compile(rf"\n{CLOSE_PARAMETER}|{CLOSE_PARAMETER}\n")
"""A grammar puts a line break after the closing tag. A JSON string has no line break, so it may contain the tag."""
FREE_END = re.compile(
    rf"\n{CLOSE_PARAMETER}"
    rf"|{CLOSE_PARAMETER}(?=\s{{0,16}}({OPEN_PARAMETER}|{CLOSE_FUNCTION}|{CLOSE_TOOL_CALL}|\Z))"
    rf"|\n(?={OPEN_PARAMETER}|{CLOSE_FUNCTION}\s{{0,16}}({CLOSE_TOOL_CALL}|\Z))"
)
"""Models misplace and omit the closing tag, but a value may be an XML file. So what follows a tag decides."""
INLINE_END = re.compile(f"{CLOSE_PARAMETER}|{FREE_END.pattern}")
"""A value that starts on its opening tag's line also ends at any closing tag."""
END_WINDOW = 40
"""The patterns look at no more characters than this."""


class QwenXml(CallFormat):
    signature = re.compile(rf"{OPEN_TOOL_CALL}\s*{OPEN_FUNCTION}probe>\s*{OPEN_PARAMETER}")
    openers = (OPEN_TOOL_CALL, OPEN_FUNCTION)
    """A model that leaves out the first opener still means to call."""
    markers = (*openers, CLOSE_TOOL_CALL)

    def __init__(self, use: ToolUse) -> None:
        super().__init__(use)
        self._declared: dict[tuple[str, str], Parameter] = {}
        self._others: dict[str, Parameter] = {}
        self._enforced = {tool.name for tool in use.allowed if tool.enforced}
        for tool in use.allowed:
            root = tool.schema
            self._others[tool.name] = xml_parameters.describe(
                xml_parameters.other_parameters(root), root, tool.enforced
            )
            for key, schema in xml_parameters.parameter_schemas(root).items():
                self._declared[tool.name, key] = xml_parameters.describe(schema, root, tool.enforced)

    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        if opener == OPEN_TOOL_CALL and not (yield from reader.take_spaced(OPEN_FUNCTION)):
            return
        name = yield from reader.take_run(NAME_RUN)
        if not is_name(name) or not (yield from reader.take(">")):
            return
        if opener == OPEN_FUNCTION and name not in self._others:
            return
        reader.drop()
        parts.open_call(name)
        parts.arguments("{")
        separator = ""
        while (found := (yield from reader.until(AFTER_VALUE, reader.hold))) == OPEN_PARAMETER:
            parts.text(reader.release().strip())
            yield from reader.take(found)
            key = yield from reader.take_run(KEY_RUN)
            if not (yield from reader.take(">")):
                continue
            parts.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            parameter = self._declared.get((name, key)) or self._others.get(name) or Parameter()
            yield from _read_value(parameter, name in self._enforced, reader, parts)
        parts.text(reader.release().strip())
        if not found:
            # The arguments stay open, so that nobody takes a part of them for the whole.
            parts.ended_in_call = True
            return
        parts.arguments("}")
        yield from drop_markup(reader, CLOSE_FUNCTION)
        yield from drop_markup(reader, CLOSE_TOOL_CALL)

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        function = lark.rule(one_of(self._function(lark, tool) for tool in self.use.allowed))
        close = rf'"\n" {lark.marker(CLOSE_TOOL_CALL)}'
        call = lark.rule(rf'"\n" {quoted(OPEN_FUNCTION)} {function} {close}')
        further = rf"(/\n{{1,2}}/? {lark.marker(OPEN_TOOL_CALL)} {call})*" if self.use.parallel else ""
        return {OPEN_TOOL_CALL: f"{call} {further}", OPEN_FUNCTION: f"{function} ({close} {further})?"}

    def _function(self, lark: LarkWriter, tool: OfferedTool) -> str:
        body = f"{self._parameters(lark, tool)} {quoted(CLOSE_FUNCTION)}" if tool.enforced else _free_body(lark)
        return " ".join([quoted(f"{tool.name}>\n"), body])

    def _parameters(self, lark: LarkWriter, tool: OfferedTool) -> str:
        root = tool.schema
        lark.check_schema(root, tool.field)
        xml_parameters.check_enforceable(root, tool.field)
        schemas = xml_parameters.parameter_schemas(root)
        if not schemas:
            others = xml_parameters.other_parameters(root)
            if others is False:
                return ""
            return rf"(/{ANY_KEY}\n/ {_value(lark, tool, self._others[tool.name], others)})*"
        required = set(xml_parameters.object_schema(root).get("required", ()))
        elements = []
        for key, schema in schemas.items():
            if schema is not False:
                start = quoted(f"{OPEN_PARAMETER}{key}>\n")
                element = f"({start} {_value(lark, tool, self._declared[tool.name, key], schema)})"
                elements.append(element if key in required else f"{element}?")
        return " ".join(elements)


def _free_body(lark: LarkWriter) -> str:
    """Return a terminal for any parameters and the function's closing tag. A value's closing tag may be missing."""
    end = quoted(CLOSE_PARAMETER)
    return lark.terminal(rf'(/{ANY_KEY}/ {lark.text(POSSIBLE_ENDS)} {end}? "\n")* {quoted(CLOSE_FUNCTION)}')


def _value(lark: LarkWriter, tool: OfferedTool, parameter: Parameter, schema: Any) -> str:
    """Return an expression for a parameter's value and its closing tag."""
    end = f"\n{CLOSE_PARAMETER}\n"
    values = [quoted(text + end) for text in (*(parameter.choices or ()), *parameter.words)]
    if parameter.is_json:
        values.append(f"{lark.json(xml_parameters.standalone(schema, tool.schema), tool.field)} {quoted(end)}")
    elif parameter.lengths:
        shortest, longest = parameter.lengths
        text = f"/(?s:.{{{shortest},{longest}}})/ & {lark.terminal(_without_closing_tag())}"
        values.append(lark.terminal(f"({text}) {quoted(end)}"))
    elif parameter.choices is None:
        values.append(lark.terminal(f"{lark.text([CLOSE_PARAMETER])} {quoted(end.lstrip())}"))
    return one_of(values)


def _without_closing_tag() -> str:
    """Return a regex for any text without a value's closing tag.

    `LarkWriter.text` uses a negation. Intersected with a length in the hundreds, that exhausts llguidance's lexer.
    """
    after_bracket = ""
    for letter in reversed(CLOSE_PARAMETER[1:]):
        further = f"|{letter}{after_bracket}" if after_bracket else ""
        after_bracket = f"([^<{letter}][^<]*{further})?"
    return "/[^<]*(<" + after_bracket.replace("/", r"\/") + ")*/"


def _read_value(parameter: Parameter, enforced: bool, reader: Reader, parts: Parts) -> Reading[None]:
    """Read a value and its closing tag. Only a string is streamed."""
    reader.drop()
    if parameter.is_string:
        parts.arguments('"')
        has_ended = yield from _read_text(
            enforced, reader, lambda text: parts.arguments(json.dumps(text, ensure_ascii=False)[1:-1])
        )
        parts.arguments('"' if has_ended else "")
    else:
        has_ended = yield from _read_text(enforced, reader, reader.hold)
        parts.arguments(parameter.to_json(reader.release()) if has_ended else reader.release())


def _read_text(enforced: bool, reader: Reader, sink: Sink) -> Reading[bool]:
    """Pass on a value's text, without the line break on each side. Return False if the stream ended inside it."""
    line_break = yield from reader.peek("\n")
    end = ENFORCED_END if enforced else FREE_END if line_break else INLINE_END
    # An empty value's two line breaks may be the same one.
    if (yield from reader.peek(*POSSIBLE_ENDS)) and (yield from _skip_end(end, reader)):
        return True
    reader.skip(line_break)
    while (yield from reader.until(POSSIBLE_ENDS, sink)):
        if (yield from _skip_end(end, reader)):
            return True
        yield from reader.copy(1, sink)
    return False


def _skip_end(end: re.Pattern[str], reader: Reader) -> Reading[bool]:
    match = end.match((yield from reader.look_ahead(END_WINDOW)))
    reader.skip(match[0] if match else "")
    return bool(match)
