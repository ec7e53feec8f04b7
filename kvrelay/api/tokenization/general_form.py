"""The text that stands for tools, calls and results where a chat template has none of its own."""

import json
import re
from collections.abc import Iterable
from typing import Any

EXAMPLE_NAME = "TOOL_NAME"
EXAMPLE_ARGUMENTS = '{"PARAMETER": "VALUE"}'
RESULT_END = "</tool_response>"
TAG_START = re.compile(r"<(?=/?tool_(?:call|response)\b)", re.IGNORECASE)


def defused(text: str) -> str:
    """Write the first character of each block's tag as JSON's escape for it, so the text opens and closes no block."""
    return TAG_START.sub(r"\\u003c", text)


def as_json(value: Any) -> str:
    return defused(json.dumps(value, ensure_ascii=False))


def call_block(call_json: str) -> str:
    return f"<tool_call>\n{call_json}\n</tool_call>"


def result_block(result: str) -> str:
    return f"<tool_response>\n{result}\n{RESULT_END}"


def instruction(tools_json: Iterable[str], own_example: str) -> str:
    """Return the text for the system message. `own_example` is a call in the template's syntax, if it has one."""
    example = own_example or call_block(f'{{"name": "{EXAMPLE_NAME}", "arguments": {EXAMPLE_ARGUMENTS}}}')
    lines = [
        "You can call these tools. Each line describes one, with a JSON schema of its arguments.",
        *tools_json,
        "",
        "To call a tool, write its name and a JSON object of its arguments in exactly this form:",
        example,
        "Then end your turn, and you will be given the result. If you need no tool, answer in plain text.",
    ]
    return "\n".join(lines)
