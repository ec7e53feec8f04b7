"""The layout of gpt-oss's answers: a series of messages, each with a header that names a channel and maybe a tool."""

import re

from kvrelay.api.formats.calls import is_name, read_arguments, read_omitted_arguments
from kvrelay.api.formats.lark import LarkWriter, one_of
from kvrelay.api.formats.layout import Turn
from kvrelay.api.formats.parser import Parts
from kvrelay.api.formats.reader import WHITESPACE, Reader, Reading, Sink
from kvrelay.api.formats.tools import OfferedTool, ToolUse
from kvrelay.api.grammars import quoted
from kvrelay.api.tokenization.encoding import spelling_pattern

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
CALL, RETURN = "<|call|>", "<|return|>"
ENDS = (END, START, CALL, RETURN)
MARKERS = (CHANNEL, CONSTRAIN, MESSAGE, *ENDS)
ANY_MARKER = spelling_pattern(MARKERS)
CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
RECIPIENT = re.compile(r"to=(functions\.)?([A-Za-z0-9_.:/-]+)")
HEADER_STARTS = (CHANNEL, MESSAGE, "to=")
HEADER_WORDS = re.compile(r"(?:(?:<\|(?:start|channel|constrain)\|>|to=|json)[\w.:/-]*|\s)*")
PARAGRAPH = "\n\n"


def is_harmony(template_source: str) -> bool:
    return all(marker in template_source for marker in (START, CHANNEL, MESSAGE))


class HarmonyLayout:
    """The analysis channel is reasoning. A message to a function is a call, and any other message is text."""

    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    stop_markers = (CALL, RETURN)

    def __init__(self, turn: Turn, use: ToolUse | None, structured: bool) -> None:
        header, in_body, _ = turn.text.rpartition(START)[2].partition(MESSAGE)
        self._open_channel = _channel(header) if in_body and turn.is_continued else None
        """The channel of the message that the prompt has begun, if any."""
        self._use = use
        self._tools = use.allowed if use else ()
        self._structured = structured

    def read(self, reader: Reader, parts: Parts) -> Reading[None]:
        reasoning, text = _Paragraphs(parts.reasoning), _Paragraphs(parts.text)
        channel = self._open_channel
        while True:
            if channel is None:
                header = yield from _read_header(reader)
                channel = _channel(header)
                name = yield from self._read_call(header, reader, parts)
                channel = "commentary" if name else channel
            if channel == "final" and self._structured:
                # The text matches the caller's grammar, so whatever looks like a marker in it is text.
                parts.text(reader.release())
                yield from reader.until((), parts.text)
                return
            body = reasoning if channel == "analysis" else text
            body.start()
            body.write(ANY_MARKER.sub("", reader.release()))
            while (found := (yield from reader.until(MARKERS, body.write))) and found not in ENDS:
                reader.skip(found)
            if not found:
                return
            if found != START:
                reader.skip(found)
            channel = None

    def rule(self, lark: LarkWriter, outputs: str | None) -> str:
        channel, message = lark.marker(CHANNEL), lark.marker(MESSAGE)
        text = lark.text(MARKERS)
        to_next = lark.rule(f'{lark.text_then(text, END)} {lark.marker(START)} "assistant"')
        required = self._use is not None and self._use.required
        endings = []
        if not required:
            content_type = f'(" "? {lark.marker(CONSTRAIN)} /json|JSON/)?' if outputs else ""
            endings.append(f'{channel} "final" {content_type} {message} {outputs or text}')
        if self._tools:
            # The model may tell the user what it is about to do. Such text could not match a caller's grammar.
            preamble = "" if required or outputs else f'({channel} "commentary" {message} {to_next})?'
            endings.append(f"{preamble} {one_of(_call(lark, tool) for tool in self._tools)}")
        messages = f'({channel} "analysis" {message} {to_next})* {one_of(endings)}'
        if self._open_channel is None:
            return messages
        if self._open_channel == "analysis" or required:
            return f"{to_next} {messages}"
        return outputs or text

    def _read_call(self, header: str, reader: Reader, parts: Parts) -> Reading[str]:
        """Read a call's arguments if the header is addressed to a function, and return the function's name."""
        recipient = RECIPIENT.search(header)
        if not recipient or not self._tools or not is_name(name := recipient[2]):
            return ""
        # The model sometimes leaves out "functions.". On the analysis channel, such a name is a built-in tool's.
        if not recipient[1] and (_channel(header) == "analysis" or all(name != tool.name for tool in self._tools)):
            return ""
        if header.endswith(MESSAGE) and (yield from read_omitted_arguments(name, reader, parts, ENDS)):
            return name
        if not (yield from read_arguments(name, reader, parts, MARKERS)):
            reader.hold(f"{name} {reader.release()}")
        return name


class _Paragraphs:
    """Joins the bodies of several messages, with a blank line between them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_text = False
        self._separator = ""

    def start(self) -> None:
        self._separator = PARAGRAPH if self._has_text else ""

    def write(self, text: str) -> None:
        if text:
            self._sink(self._separator + text)
            self._has_text = True
            self._separator = ""


def _channel(header: str) -> str:
    match = CHANNEL_NAME.search(header)
    return match[1] if match else "final"


def _read_header(reader: Reader) -> Reading[str]:
    """Read a message's header, if the model wrote one. Text that is not part of a header stays held or unread."""
    if not (yield from reader.take(START)):
        yield from reader.take_run(WHITESPACE)
        if not (yield from reader.peek(*HEADER_STARTS)):
            return ""
    found = yield from reader.until((MESSAGE, *ENDS), reader.hold)
    header = reader.release()
    if found == MESSAGE:
        reader.skip(found)
        return header + MESSAGE
    reader.hold(HEADER_WORDS.sub("", header, count=1))
    return header


def _call(lark: LarkWriter, tool: OfferedTool) -> str:
    """Return an expression for a call. The model names the recipient after the channel, and its template before it."""
    channel, constrain = lark.marker(CHANNEL), lark.marker(CONSTRAIN)
    recipient = quoted(f" to=functions.{tool.name}")
    header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
    content_type = lark.rule(f'(" "? {constrain} "json" | " json")?')
    return f"{header} {content_type} {lark.marker(MESSAGE)} {lark.json(tool.grammar_schema, tool.field)}"
