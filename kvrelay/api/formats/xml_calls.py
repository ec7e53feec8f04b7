"""The format of Qwen3-Coder and Qwen3.5, in which each argument is an XML element. The parser turns them into JSON."""

import json
import re
from typing import Any

from kvrelay.api.formats import xml_parameters
from kvrelay.api.formats.calls import NAME_RUN, CallFormat, drop_markup, is_name
from kvrelay.api.formats.lark import LarkWriter, one_of
from kvrelay.api.formats.parser import Parts
from kvrelay.api.formats.reader import Reader, Reading
from kvrelay.api.formats.tools import OfferedTool, ToolUse
from kvrelay.api.formats.xml_parameters import Parameter
from kvrelay.api.grammars import quoted

OPEN, CLOSE = "<tool_call>", "</tool_call>"
OPEN_FUNCTION, CLOSE_FUNCTION = "<function=", "</function>"
OPEN_PARAMETER, CLOSE_PARAMETER = "<parameter=", "</parameter>"
AFTER_VALUE = (OPEN_PARAMETER, CLOSE_FUNCTION, CLOSE, OPEN)
KEY_RUN = re.compile(r"[^<>\n]*")


class QwenXml(CallFormat):
    signature = re.compile(r"<tool_call>\s*<function=probe>\s*<parameter=")
    openers = (OPEN, OPEN_FUNCTION)
    """A model that leaves out the first opener still means to call."""
    markers = (*openers, CLOSE)

    def __init__(self, use: ToolUse) -> None:
        super().__init__(use)
        self._declared: dict[tuple[str, str], Parameter] = {}
        self._others: dict[str, Parameter] = {}
        for tool in use.allowed:
            root = tool.schema
            self._others[tool.name] = xml_parameters.describe(
                xml_parameters.other_parameters(root), root, tool.enforced
            )
            for key, schema in xml_parameters.parameter_schemas(root).items():
                self._declared[tool.name, key] = xml_parameters.describe(schema, root, tool.enforced)

    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        if opener == OPEN and not (yield from reader.take_spaced(OPEN_FUNCTION)):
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
            yield from _read_value(parameter, reader, parts)
        parts.text(reader.release().strip())
        if not found:
            # The arguments stay open, so that nobody takes a part of them for the whole.
            parts.ended_in_call = True
            return
        parts.arguments("}")
        yield from drop_markup(reader, CLOSE_FUNCTION)
        yield from drop_markup(reader, CLOSE)

    def rules(self, lark: LarkWriter) -> dict[str, str]:
        function = lark.rule(one_of(self._function(lark, tool) for tool in self.use.allowed))
        close = rf'"\n" {lark.marker(CLOSE)}'
        call = lark.rule(rf'"\n" {quoted(OPEN_FUNCTION)} {function} {close}')
        further = rf"(/\n{{1,2}}/? {lark.marker(OPEN)} {call})*" if self.use.parallel else ""
        return {OPEN: f"{call} {further}", OPEN_FUNCTION: f"{function} ({close} {further})?"}

    def _function(self, lark: LarkWriter, tool: OfferedTool) -> str:
        parameters = self._parameters(lark, tool) if tool.enforced else _any_parameters(_any_value(lark))
        return " ".join([quoted(f"{tool.name}>\n"), parameters, quoted(CLOSE_FUNCTION)])

    def _parameters(self, lark: LarkWriter, tool: OfferedTool) -> str:
        root = tool.schema
        lark.check_schema(root, tool.field)
        xml_parameters.check_enforceable(root, tool.field)
        schemas = xml_parameters.parameter_schemas(root)
        if not schemas:
            others = xml_parameters.other_parameters(root)
            return "" if others is False else _any_parameters(_value(lark, tool, self._others[tool.name], others))
        required = set(xml_parameters.object_schema(root).get("required", ()))
        elements = []
        for key, schema in schemas.items():
            if schema is not False:
                start = quoted(f"{OPEN_PARAMETER}{key}>\n")
                element = f"({start} {_value(lark, tool, self._declared[tool.name, key], schema)})"
                elements.append(element if key in required else f"{element}?")
        return " ".join(elements)


def _any_parameters(value: str) -> str:
    return rf"(/{OPEN_PARAMETER}[^<>\n]{{1,128}}>\n/ {value})*"


def _any_value(lark: LarkWriter) -> str:
    end = quoted(f"{CLOSE_PARAMETER}\n")
    return lark.terminal(f"{lark.text([CLOSE_PARAMETER])} {end}")


def _value(lark: LarkWriter, tool: OfferedTool, parameter: Parameter, schema: Any) -> str:
    """Return an expression for a parameter's value and its closing tag."""
    end = f"\n{CLOSE_PARAMETER}\n"
    if not parameter.is_json and parameter.choices is None:
        return _any_value(lark)
    values = [quoted(text + end) for text in (*(parameter.choices or ()), *parameter.words)]
    if parameter.is_json:
        values.append(f"{lark.json(xml_parameters.standalone(schema, tool.schema), tool.field)} {quoted(end)}")
    return one_of(values)


def _read_value(parameter: Parameter, reader: Reader, parts: Parts) -> Reading[None]:
    """Read a value and its closing tag. Only a string is streamed."""
    # Where a value has lines of its own, only a tag next to a line break closes it. No JSON string has such a tag.
    has_own_lines = yield from reader.take("\n")
    ends = (f"\n{CLOSE_PARAMETER}", f"{CLOSE_PARAMETER}\n") if has_own_lines else (CLOSE_PARAMETER,)
    reader.drop()
    if parameter.is_string:
        parts.arguments('"')
        end = yield from reader.until(ends, lambda text: parts.arguments(json.dumps(text, ensure_ascii=False)[1:-1]))
        parts.arguments('"' if end else "")
    else:
        end = yield from reader.until(ends, reader.hold)
        parts.arguments(parameter.to_json(reader.release()) if end else reader.release())
    reader.skip(end)
