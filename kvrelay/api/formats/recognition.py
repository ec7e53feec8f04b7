"""Recognises a model's formats from its chat template and its tokens."""

from functools import cached_property

from kvrelay.api.formats import harmony
from kvrelay.api.formats.calls import CallFormat
from kvrelay.api.formats.json_calls import DeepSeek, DeepSeekFenced, Hermes, Llama, Mistral, MistralList
from kvrelay.api.formats.layout import Turn
from kvrelay.api.formats.tagged import REASONING_TAGS
from kvrelay.api.formats.xml_calls import QwenXml
from kvrelay.api.request import Message, Options, PastToolCall, Prompt, Tool
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import InvalidRequestError

CALL_FORMATS: tuple[type[CallFormat], ...] = (QwenXml, Llama, Mistral, MistralList, DeepSeek, DeepSeekFenced, Hermes)
SAMPLE_TOOL = Tool(
    name="probe", description="A tool.", parameters={"type": "object", "properties": {"key": {"type": "string"}}}
)
SAMPLE_CALL = PastToolCall(id="a1b2c3d4e", name=SAMPLE_TOOL.name, arguments='{"key": "value"}')
SAMPLE_MESSAGES = [
    Message(role="user", content="A question."),
    Message(role="assistant", content="", tool_calls=[SAMPLE_CALL]),
    Message(role="tool", content="A result.", tool_call_id=SAMPLE_CALL.id),
]
SAMPLE_LIMIT = 1 << 20
HEADER_TOKENS = 64
"""A generation prompt has fewer tokens than this."""


class ModelFormats:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template_source
        self.special = {spelling: token for token, spelling in tokenizer.special_tokens.items()}
        markers = [
            *harmony.MARKERS,
            *(marker for tags in REASONING_TAGS for marker in (tags.open, tags.close)),
            *(marker for calls in CALL_FORMATS for marker in (*calls.markers, *calls.stop_markers)),
        ]
        self.marker_tokens = {marker: token for marker in markers if (token := self._token_of(marker)) is not None}
        """The markers that llguidance matches only as tokens: special tokens, and added ones of the form <...>."""
        self.is_harmony = harmony.is_harmony(source)
        written = (tags for tags in REASONING_TAGS if tags.open in source or tags.close in source)
        known = (tags for tags in REASONING_TAGS if tags.close in self.marker_tokens)
        self.reasoning_tags = next(written, None) or next(known, None)
        tags = (self.reasoning_tags.open, self.reasoning_tags.close) if self.reasoning_tags else ()
        self._turn_tokens = {
            token
            for token, spelling in tokenizer.control_tokens.items()
            if (spelling == harmony.START if self.is_harmony else spelling not in tags)
        }

    @cached_property
    def call_format(self) -> type[CallFormat] | None:
        """The format in which the model is shown its calls, which is the general form if its template has none."""
        tokenizer = self._tokenizer
        # Where the template cannot write a call, only the prompt's instructions say how the model should.
        prompt = Prompt("messages", SAMPLE_MESSAGES if tokenizer.shows_tool_calls else SAMPLE_MESSAGES[:1])
        try:
            sample = tokenizer.decode(tokenizer.encode(prompt, SAMPLE_LIMIT, options=Options(tools=[SAMPLE_TOOL])))
        except InvalidRequestError:
            return None
        return next((calls for calls in CALL_FORMATS if calls.signature.search(sample)), None)

    def turn(self, prompt: list[int], is_continued: bool) -> Turn:
        earliest = 0 if is_continued else max(0, len(prompt) - HEADER_TOKENS)
        marks = (at for at in reversed(range(earliest, len(prompt))) if prompt[at] in self._turn_tokens)
        return Turn(self._tokenizer.decode(prompt[next(marks, earliest) :]), is_continued)

    def _token_of(self, marker: str) -> int | None:
        if marker in self.special:
            return self.special[marker]
        if not (marker.startswith("<") and marker.endswith(">")):
            return None
        try:
            token = self._tokenizer.encode(Prompt("marker", marker), SAMPLE_LIMIT, add_bos=False)[-1]
        except InvalidRequestError:  # The tokenizer has a token that the model lacks.
            return None
        return token if self._tokenizer.decode([token]).strip() == marker else None
