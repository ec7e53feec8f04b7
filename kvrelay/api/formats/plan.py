"""Decides how a request's answer is constrained and parsed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvrelay.api.request import Options
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.results import Chunk


class Parser(Protocol):
    def push(self, chunk: Chunk) -> Chunk:
        """Return the chunk with its text split into `text`, `reasoning` and `tool_calls`."""


@dataclass(frozen=True)
class AnswerPlan:
    grammar: str | None = None
    """A checked llguidance grammar for the whole answer."""
    shown_tokens: frozenset[int] = frozenset()
    """The special tokens that the detokenizer must spell out for the parser."""
    stop_tokens: frozenset[int] = frozenset()
    """The tokens that end an answer, besides the model's own end tokens."""
    new_parser: Callable[[], Parser] | None = None
    """This makes the parser for one choice. It is None if there is nothing to parse."""


class AnswerPlanner:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def plan(self, options: Options, prompt: list[int], is_chat: bool) -> AnswerPlan:
        """Plan the answer to one prompt. This may compile a grammar, so call it off the event loop."""
        return AnswerPlan()
