"""Turns JSON schemas, regexes, choices and grammars into llguidance's Lark, and refuses what cannot be enforced."""

import json
import re
from functools import cached_property
from hashlib import sha256
from typing import Any

from llguidance import LLMatcher

from kvrelay.api.grammar_process import GrammarProcess, Outcome, Task
from kvrelay.api.request import JsonObject, StructuredOutputs
from kvrelay.api.schemas import for_llguidance
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import invalid

MAX_GRAMMAR_BYTES = 512 << 10
WHITESPACE = r" |\r?\n[ \t]{0,32}"
"""JSON may have a space, or a line break and its indentation, between tokens. A model cannot loop on whitespace."""
VERDICTS_KEPT = 16_384
POSITION = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: ")
SOURCE_EXCERPT = re.compile(r"\n *\d+ \| .*", re.DOTALL)
SCHEMA_PROBLEMS = {
    r"Unimplemented keys: \[(.*)\]": r"the keyword \1 cannot be enforced",
    r"oneOf constraints are not supported.*": '"oneOf" cannot be enforced where its alternatives overlap; use "anyOf"',
    r"Unknown format: (.*)": r'the "format" \1 cannot be enforced',
    r"regex parse error.*error: (.*)": r'a "pattern" cannot be enforced: \1',
    r"Resource '(.*?)' is not present.*": r'the "$ref" \1 is not inside the schema, and nothing is fetched',
}
"""These reword llguidance's errors, so that each names the schema's keyword."""


class Grammars:
    """Compiling takes time, so call these methods off the event loop. Several threads may call them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._problems: dict[bytes, str] = {}
        """What is wrong with each recent grammar, by its digest. A usable grammar has an empty string."""

    def for_outputs(self, structured: StructuredOutputs) -> str:
        """Return the Lark grammar that an answer must match."""
        if structured.json_object:
            return "start: " + self.json_rule({"type": "object"}, "structured_outputs.json_object", structured)
        if structured.json_schema is not None:
            return "start: " + self.json_rule(structured.json_schema, "structured_outputs.json", structured)
        if structured.choice:
            field, lark = "structured_outputs.choice", "start: " + " | ".join(map(quoted, structured.choice))
        elif structured.regex is not None:
            field, lark = "structured_outputs.regex", _from_regex(structured.regex)
        else:
            assert structured.grammar is not None
            field = "structured_outputs.grammar"
            converted = self._run(Task(structured.grammar, converts=True), field)
            if converted.problem:
                raise invalid(field, _one_line(converted.problem))
            lark = converted.lark
        self.check(lark, field)
        return lark

    def json_rule(self, schema: JsonObject | bool, field: str, structured: StructuredOutputs | None = None) -> str:
        """Return a Lark expression for the JSON texts that are valid under the schema."""
        if schema is False:
            raise invalid(field, "is the schema `false`, under which no answer is valid")
        options: dict[str, Any] = {"whitespace_pattern": (structured and structured.whitespace_pattern) or WHITESPACE}
        if structured and structured.disable_any_whitespace:
            options = {"whitespace_flexible": False}
        elif structured and structured.whitespace_pattern:
            self.check(_from_regex(structured.whitespace_pattern), "structured_outputs.whitespace_pattern")
        # The caller's own x-guidance is replaced, because it can make llguidance skip keywords.
        exact = {} if schema is True else for_llguidance(schema, field)
        rule = "%json " + json.dumps(exact | {"x-guidance": options}, ensure_ascii=False)
        if problem := self._problem_with(f"start: {rule}", field):
            for pattern, wording in SCHEMA_PROBLEMS.items():
                problem = re.sub(pattern, wording, problem, flags=re.DOTALL)
            raise invalid(field, _one_line(problem))
        return rule

    def check(self, grammar: str, field: str) -> None:
        """Refuse a grammar that is wrong, or that a worker could not compile within the limits."""
        if problem := self._problem_with(grammar, field):
            raise invalid(field, _one_line(problem))

    def _problem_with(self, grammar: str, field: str) -> str:
        digest = sha256(grammar.encode()).digest()
        if (problem := self._problems.get(digest)) is None:
            problem = POSITION.sub("", SOURCE_EXCERPT.sub("", self._run(Task(grammar), field).problem))[-1000:]
            if len(self._problems) >= VERDICTS_KEPT:
                self._problems.clear()
            self._problems[digest] = problem
        return problem

    def _run(self, task: Task, field: str) -> Outcome:
        _check_size(task.grammar, field)
        if self._process is None:
            raise invalid(field, "needs a tokenizer of the tokenizers library, and this model's is in Python")
        return self._process.run(task)

    @cached_property
    def _process(self) -> GrammarProcess | None:
        vocabulary = self._tokenizer.vocabulary
        return GrammarProcess(vocabulary) if vocabulary else None


def _check_size(grammar: str, field: str) -> None:
    if len(grammar) > MAX_GRAMMAR_BYTES or len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"gives a grammar that is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")


def _from_regex(regex: str) -> str:
    _check_size(regex, "structured_outputs.regex")
    lark: str = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]["lark_grammar"]
    return lark


def quoted(text: str) -> str:
    """Return Lark's literal for a text. Lark reads JSON's escapes, but its lexer refuses a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _one_line(problem: str) -> str:
    return " ".join(problem.split())[:500]
