"""The interface between the planner and the two ways in which answers are laid out."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.api.formats.lark import LarkWriter
from kvrelay.api.formats.parser import Parts
from kvrelay.api.formats.reader import Markers, Reader, Reading


@dataclass(frozen=True)
class Turn:
    """The end of a prompt, from the last token that marks a turn."""

    text: str
    is_continued: bool
    """Whether the answer continues a message that the prompt has begun."""


class Layout(Protocol):
    """How the reasoning, text and calls of one request's answers follow each other."""

    @property
    def markers(self) -> Markers:
        """The markers that the parser has to see."""

    @property
    def stop_markers(self) -> Markers:
        """The tokens with which the model may end its turn, besides its end tokens."""

    def read(self, reader: Reader, parts: Parts) -> Reading[None]:
        """Parse a whole answer."""

    def rule(self, lark: LarkWriter, outputs: str | None) -> str:
        """Return an expression for a whole answer. `outputs` is the rule that its text has to match, if any."""
