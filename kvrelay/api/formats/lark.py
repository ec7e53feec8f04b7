"""Writes grammars in llguidance's Lark."""

import time
from collections.abc import Iterable, Mapping

from kvrelay.api.grammars import MAX_GRAMMAR_BYTES, Grammars, quoted
from kvrelay.api.request import JsonObject, StructuredOutputs
from kvrelay.errors import invalid

MAX_SCHEMAS_S = 10
"""The time for checking all of one request's schemas, each of which is compiled by itself."""
ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \t\r\n]{0,16}/"
"""This terminal is the whitespace around a call's JSON punctuation. It is bounded, so a model cannot loop on it."""


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class LarkWriter:
    """Collects the definitions of one grammar.

    llguidance's lexer is greedy and never backtracks. So text that could start several things has to be inside one
    terminal for each of them, and not spread over a rule.
    """

    def __init__(
        self, grammars: Grammars, marker_tokens: Mapping[str, int], structured: StructuredOutputs | None
    ) -> None:
        self._grammars = grammars
        self._marker_tokens = marker_tokens
        self._structured = structured
        self._names: dict[str, str] = {}
        self._definitions: list[str] = []
        self._size = 0
        self._deadline_at = time.monotonic() + MAX_SCHEMAS_S

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL", expression)

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_tokens

    def marker(self, marker: str) -> str:
        """Return the marker as its token if it has one, since no text in a grammar matches such a token."""
        return f"<[{self._marker_tokens[marker]}]>" if self.is_token(marker) else quoted(marker)

    def json(self, schema: JsonObject | bool, field: str) -> str:
        rule = self.rule(self._json_rule(schema, field))
        if self._size > MAX_GRAMMAR_BYTES:  # Each schema is compiled, so a grammar that is too large stops early.
            raise invalid("tools", f"give a grammar that is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")
        return rule

    def check_schema(self, schema: JsonObject, field: str) -> None:
        self._json_rule(schema, field)

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text(self, without: Iterable[str], not_starting: Iterable[str] = ()) -> str:
        """Return a terminal for any text that spells none of the markers, and starts with none of the expressions."""
        excluded = [f"{ANY_TEXT} {quoted(marker)}" for marker in without] + list(not_starting)
        return self.terminal(f"{ANY_TEXT} & ~({one_of(excluded)} {ANY_TEXT})" if excluded else ANY_TEXT)

    def text_then(self, text: str, marker: str) -> str:
        """Return an expression for a terminal from `text` that excludes the marker, followed by the marker."""
        expression = f"{text} {self.marker(marker)}"
        return expression if self.is_token(marker) else self.terminal(expression)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])

    def _json_rule(self, schema: JsonObject | bool, field: str) -> str:
        if time.monotonic() > self._deadline_at:
            raise invalid("tools", f"have schemas that take longer than the limit of {MAX_SCHEMAS_S} s to compile")
        return self._grammars.json_rule(schema, field, self._structured)

    def _define(self, kind: str, expression: str) -> str:
        key = f"{kind}: {expression}"
        if key not in self._names:
            self._names[key] = name = f"{kind}_{len(self._names)}"
            self._definitions.append(f"{name}: {expression}")
            self._size += len(expression)
        return self._names[key]
