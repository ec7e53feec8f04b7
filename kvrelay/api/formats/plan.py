"""Decides how a request's answer is constrained and parsed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvrelay.api.formats.calls import CallFormat
from kvrelay.api.formats.harmony import HarmonyLayout
from kvrelay.api.formats.lark import LarkWriter, one_of
from kvrelay.api.formats.layout import Layout
from kvrelay.api.formats.parser import Parser as Parser
from kvrelay.api.formats.parser import openai_id
from kvrelay.api.formats.recognition import ModelFormats
from kvrelay.api.formats.tagged import Start, TaggedLayout, find_start
from kvrelay.api.formats.tools import ToolUse, constrains_calls, tool_use
from kvrelay.api.grammars import Grammars
from kvrelay.api.request import Options, StructuredOutputs
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import invalid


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
    """Plans the answers of one model. Several threads may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer)
        self._formats = ModelFormats(tokenizer)

    def plan(self, options: Options, prompt: list[int], is_chat: bool) -> AnswerPlan:
        """Plan the answer to one prompt. This may compile a grammar, so call it off the event loop."""
        structured = options.structured_outputs
        outputs = self._grammars.for_outputs(structured) if structured else None
        if not is_chat:
            return AnswerPlan(outputs)
        formats = self._formats
        use = tool_use(options)
        calls = self._calls(use) if use and not formats.is_harmony else None
        layout = self._layout(prompt, options, use, calls)
        if not layout:
            return AnswerPlan(outputs)
        stop_tokens = self._tokens(layout.stop_markers) - self._tokenizer.end_tokens
        grammar = None
        # Where no grammar can keep the model from calling, a call that it writes under "none" comes back as text.
        if outputs or (use and constrains_calls(options) and (use.allowed or self._tokenizer.vocabulary)):
            grammar = self._grammar(layout, structured, outputs, stop_tokens)
            self._grammars.check(grammar, "tools" if use else "structured_outputs")
        new_parser = partial(Parser, layout.read, calls.new_id if calls else openai_id, bool(use and use.allowed))
        return AnswerPlan(grammar, self._tokens(layout.markers), stop_tokens, new_parser if layout.markers else None)

    def _calls(self, use: ToolUse) -> CallFormat | None:
        if call_format := self._formats.call_format:
            return call_format(use)
        if use.allowed:
            raise invalid(
                "tools",
                "the model's chat template writes calls in a format that kvrelay cannot parse; "
                "serve it with a --chat-template in one of the formats in docs/tools.md",
            )
        return None

    def _layout(
        self, prompt: list[int], options: Options, use: ToolUse | None, calls: CallFormat | None
    ) -> Layout | None:
        """Return None if the answer can have neither reasoning nor calls."""
        formats = self._formats
        if not (formats.is_harmony or formats.reasoning_tags or calls):
            return None
        turn = formats.turn(prompt, options.continue_final_message)
        structured = options.structured_outputs is not None
        if formats.is_harmony:
            return HarmonyLayout(turn, use, structured)
        start = find_start(formats.reasoning_tags, turn)
        if start is Start.AFTER_REASONING and not calls:
            return None
        return TaggedLayout(formats.reasoning_tags, start, calls, structured, formats.special.keys())

    def _grammar(
        self, layout: Layout, structured: StructuredOutputs | None, outputs: str | None, stop_tokens: frozenset[int]
    ) -> str:
        lark = LarkWriter(self._grammars, self._formats.marker_tokens, structured)
        answer = layout.rule(lark, outputs and lark.nested(outputs))
        # llguidance allows the model's end tokens wherever the grammar is complete, but knows no other stop token.
        ending = f"{one_of(f'<[{token}]>' for token in sorted(stop_tokens))}?" if stop_tokens else ""
        return lark.grammar(f"{answer} {ending}")

    def _tokens(self, markers: tuple[str, ...]) -> frozenset[int]:
        special = self._formats.special
        return frozenset([special[marker] for marker in markers if marker in special])
