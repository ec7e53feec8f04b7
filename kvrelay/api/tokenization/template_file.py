"""Reads the value of --chat-template. This module imports neither torch nor transformers."""

import json
import re
from pathlib import Path
from typing import Any

from kvrelay.errors import ModelError

JINJA_START = re.compile(r"\{[{%#]")
JSON_SIGN = re.compile(r'\A\s*\{\s*"|"chat_template"\s*:')
"""JSON with a comment before it must be refused, or all of it would be rendered into every prompt."""


def template_text(value: str) -> str:
    """Return the content of the file that `value` names, or `value` if it is a template itself.

    The result is again a value for --chat-template, and means the same on every machine.
    """
    if JINJA_START.search(value):
        return value
    try:
        content = Path(value).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, RuntimeError) as error:  # The second is for the home folder of an unknown user.
        raise ModelError(f"--chat-template is not a Jinja template, nor a readable file: {error!s:.300}") from error
    except ValueError as error:
        raise ModelError(f"--chat-template {value:.200} is not text in UTF-8: {error}") from error
    if not JINJA_START.search(text):
        raise ModelError(f"--chat-template {value:.200} holds no Jinja template")
    return text


def read_templates(value: str) -> dict[str, str]:
    """Return templates by name. A JSON file, such as tokenizer_config.json, may have several in `chat_template`."""
    text = template_text(value)
    if not JSON_SIGN.search(text):
        return {"default": text}
    try:
        content = json.loads(text, strict=False)
    except ValueError as error:
        raise ModelError(f"--chat-template looks like JSON, but is not valid JSON: {error}") from error
    stated = content.get("chat_template") if isinstance(content, dict) else None
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    templates: dict[str, Any] = stated if isinstance(stated, dict) else {"default": stated}
    if not templates.get("default") or not all(isinstance(source, str) for source in templates.values()):
        raise ModelError(
            '--chat-template is JSON, so its "chat_template" should be a template, or a list of objects with a '
            '"name" and a "template", one of them named "default"'
        )
    return templates
