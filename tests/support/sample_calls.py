"""Two small tools, and calls of them, for the tests of call formats."""

from tests.support.answers import Parsed

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": False}
TOOLS = [{"name": "f", "parameters": SCHEMA}, {"name": "g"}]
REQUIRED = {"mode": "required"}
YES_OR_NO = {"choice": ["yes", "no"]}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'
CALLED = (("f", '{"a": "x"}'),)
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


def called(*calls, **fields):
    return Parsed(calls=calls or CALLED, finish_reason="tool_calls", **fields)


def xml_call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"
