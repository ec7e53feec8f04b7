"""The request schema and its validator, which every protocol shares."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, Strict, TypeAdapter, ValidationError

from kvrelay.cache.recipe import MAX_RATIO, MIN_RATIO, Recipe
from kvrelay.errors import InvalidRequestError, invalid
from kvrelay.protocol.job import Fork
from kvrelay.results import Codec, RestoreMethod, Role, RouteOption

Parsed = TypeVar("Parsed")

MAX_REQUEST_BYTES = 16 << 20
MAX_TEST_BYTES = 256 << 20
DAY_S = 86_400
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_ITEMS = 8192
"""The most items in any list or object, other than a prompt's tokens."""
MAX_PARTS = 32_768
"""The most content parts in all of a request's messages."""
MAX_NAME = 256
"""The most characters in a message's name."""
MAX_CONTEXT_NAME = 200
MAX_TOOLS = 512
CHAT_OPTIONS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
INTERNAL_STEPS = ("[key]", "dict[str,any]")
"""pydantic adds these to an error's path, and they are no fields."""
NO_FORK = Fork()
BYTES_PER_TOKEN = 4
MESSAGE_BYTES = 64


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
JsonObject = dict[str, Any]


class PastToolCall(StrictModel):
    """A call that the assistant made in an earlier turn."""

    id: str = Field("", max_length=MAX_NAME)
    name: Name
    arguments: str = "{}"


class Message(StrictModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = Field(None, max_length=MAX_NAME)
    reasoning: str | None = None
    tool_calls: list[PastToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: str | None = Field(None, max_length=MAX_NAME)
    """In a tool's message, the id of the call that it answers."""


class Tool(StrictModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None
    """The JSON schema of the arguments."""
    strict: bool = False
    """Whether a grammar holds the arguments to the schema even when the model may choose not to call."""


class ToolChoice(StrictModel):
    mode: Literal["auto", "none", "required"] = "auto"
    names: list[Name] = Field([], max_length=MAX_TOOLS)
    """Only these tools may be called, though the prompt lists all. Empty allows every tool."""


class StructuredOutputs(StrictModel):
    """What the answer's text must match. Exactly one of the first five fields is set."""

    model_config = ConfigDict(validate_by_name=True)

    json_schema: JsonObject | bool | None = Field(None, validation_alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=MAX_ITEMS)
    grammar: str | None = None
    """A Lark or GBNF grammar."""
    whitespace_pattern: str | None = Field(None, max_length=MAX_NAME)
    """A regex for the whitespace that JSON may have between its tokens."""
    disable_any_whitespace: bool = False


class Options(StrictModel):
    """A request's options. An omitted sampling option takes the model's default if it has one, or else this one."""

    model: str | None = Field(None, max_length=1024)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: Seed | None = None
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=1024)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    ignore_eos: bool = False
    route: RouteOption = "auto"
    restore: RestoreMethod = "auto"
    codec: Codec = "exact"
    context: str | None = Field(None, min_length=1, max_length=MAX_CONTEXT_NAME)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    structured_outputs: StructuredOutputs | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field({}, max_length=64)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """Whether the answer continues the last message. If so, `add_generation_prompt` has no effect."""


class Lifetime(StrictModel):
    ttl_seconds: int = Field(ge=1, le=3650 * DAY_S)


class ContextOptions(Lifetime):
    ttl_seconds: int = Field(DAY_S, ge=1, le=3650 * DAY_S)
    name: str = Field("", max_length=MAX_CONTEXT_NAME)
    compact: float | None = Field(None, ge=MIN_RATIO, le=MAX_RATIO)


class ReplaceOptions(StrictModel):
    expected_version: int | None = Field(None, ge=1, lt=2**63)


class AppendOptions(ReplaceOptions):
    on_new_line: bool = False
    """Whether a line break is put before the text, if neither it nor the context has one at the join."""


class Question(StrictModel):
    document: str
    question: str
    segment_tokens: int = Field(1024, ge=16, lt=2**31)
    note_tokens: int = Field(64, ge=1, le=8192)


OPTIONS = TypeAdapter(Options)
QUESTION = TypeAdapter(Question)
LIFETIME = TypeAdapter(Lifetime)
CONTEXT_OPTIONS = TypeAdapter(ContextOptions)
REPLACE_OPTIONS = TypeAdapter(ReplaceOptions)
APPEND_OPTIONS = TypeAdapter(AppendOptions)
JSON_OBJECT: TypeAdapter[JsonObject] = TypeAdapter(Annotated[JsonObject, Strict()])
TEXT: TypeAdapter[str] = TypeAdapter(Annotated[str, Strict()])
ROLE: TypeAdapter[Role] = TypeAdapter(Role)
TOKEN_IDS: TypeAdapter[list[int]] = TypeAdapter(Annotated[list[Annotated[int, Strict()]], Field(fail_fast=True)])
MESSAGES: TypeAdapter[list[Message]] = TypeAdapter(Annotated[list[Message], Field(fail_fast=True)])


@dataclass(frozen=True)
class Prompt:
    field: str
    """The name of the prompt's field in the caller's protocol, for error messages."""
    content: str | list[int] | list[Message]

    @property
    def is_chat(self) -> bool:
        return bool(self.content) and isinstance(self.content[0], Message)

    @property
    def size(self) -> int:
        """This estimate of the prompt's bytes of text predicts the work of tokenizing it."""
        if isinstance(self.content, str):
            return len(self.content)
        if self.is_chat:
            return sum(_message_size(message) for message in self.content if isinstance(message, Message))
        return len(self.content) * BYTES_PER_TOKEN


def _message_size(message: Message) -> int:
    calls = sum(len(call.arguments) + MESSAGE_BYTES for call in message.tool_calls or ())
    return len(message.content) + len(message.reasoning or "") + calls + MESSAGE_BYTES


@dataclass(frozen=True)
class WarmPrefix:
    """The KV cache of the tools and the first `messages` messages should stay in the pool for `seconds`."""

    messages: Annotated[int, Field(ge=0)]
    seconds: Annotated[float, Field(gt=0, le=3600)]


WARM_PREFIX = TypeAdapter(WarmPrefix)


@dataclass(frozen=True)
class Request:
    """A validated request. The answers to prompt `p` are choices `p * n` to `p * n + n - 1`."""

    prompts: list[Prompt]
    options: Options
    default_max_tokens: int | None = None
    background: bool = False
    on_progress: Callable[[int], None] | None = None
    """This is called with the number of prompt tokens prefilled so far."""
    fork: Fork = NO_FORK
    templated: bool = False
    """Whether the prompts are token ids that already hold the chat template."""
    seeds: list[int] | None = None
    """A seed for each prompt, in place of `options.seed`."""
    warm_prefix: WarmPrefix | None = None
    fitted_max_tokens: int | None = None
    """This is like `options.max_tokens`, but shrinks to the room that the prompt leaves and is never refused."""
    recipe: Recipe | None = None
    """The prompt is the tokens of a context that is not stored yet, and this compacts them."""

    def for_model(self, model: str | None) -> "Request":
        return replace(self, options=self.options.model_copy(update={"model": model}))


def check_count(field: str, items: object, limit: int) -> None:
    """Refuse a collection that is too long. Call this before iterating: millions of items would stall every stream."""
    if isinstance(items, Sized) and not isinstance(items, str) and len(items) > limit:
        raise invalid(field, f"has {len(items)} items, and the limit is {limit}")


def check_choices(prompts: int, n: int) -> None:
    if prompts * n > MAX_CHOICES:
        raise invalid("prompt", f"{prompts} prompts with n = {n} exceed {MAX_CHOICES} choices a request")


def only_prompt(given: Mapping[str, str | list[int] | list[Message] | None]) -> Prompt:
    """Return the one prompt among a protocol's prompt fields. Exactly one of them must be set."""
    first, *others = given
    prompts = [Prompt(field, content) for field, content in given.items() if content is not None and content != []]
    if not prompts:
        raise invalid(first, f"is empty, and so are {' and '.join(others)}")
    if len(prompts) > 1:
        raise invalid(prompts[1].field, f"cannot be sent together with {prompts[0].field}")
    return prompts[0]


def check_test_sizes(sizes: list[int]) -> None:
    if not 0 < len(sizes) <= 32 or not all(0 < size <= MAX_TEST_BYTES for size in sizes):
        raise invalid("sizes", f"should be 1 to 32 sizes, each from 1 byte to {MAX_TEST_BYTES >> 20}MiB")


def check_options(fields: dict[str, Any]) -> Options:
    for name, value in fields.items():
        check_count(name, value, MAX_ITEMS)
    options = check(OPTIONS, fields)
    if options.max_tokens == 0 and not options.echo and options.prompt_logprobs is None:
        raise invalid("max_tokens", "should be at least 1, unless the request asks about its prompt")
    if structured := options.structured_outputs:
        kinds = (structured.json_schema, structured.json_object or None, structured.regex, structured.choice)
        if sum(kind is not None for kind in (*kinds, structured.grammar)) != 1:
            raise invalid(
                "structured_outputs", "should have exactly one of json, json_object, regex, choice and grammar"
            )
    _check_tools(options)
    return options


def check_chat_options(options: Options, is_chat: bool) -> None:
    """Refuse the options that only a chat template can honour, if the prompt is not messages."""
    for name in () if is_chat else CHAT_OPTIONS:
        if getattr(options, name) != Options.model_fields[name].default:
            raise invalid(name, "applies only to a prompt of messages")


def _check_tools(options: Options) -> None:
    names: set[str] = set()
    for index, tool in enumerate(options.tools):
        if tool.name in names:
            raise invalid(f"tools[{index}].name", f"{tool.name} is the name of an earlier tool too")
        names.add(tool.name)
    for name in options.tool_choice.names:
        if name not in names:
            raise invalid("tool_choice", f"names {name!r}, which is not among the tools")
    if options.tool_choice.mode == "required" and not names:
        raise invalid("tool_choice", "requires a call, and there are no tools")


def check(schema: TypeAdapter[Parsed], value: object, field: str = "") -> Parsed:
    """Validate `value`, which the caller knows as `field`, and name the first thing wrong with it."""
    try:
        return schema.validate_python(value)
    except ValidationError as error:
        raise _first_problem(error.errors()[0], field) from None


def _first_problem(problem: Mapping[str, Any], field: str) -> InvalidRequestError:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in problem["loc"]
        if step not in INTERNAL_STEPS
    )
    path = (field + "".join(steps)).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        return invalid(path, "is not supported")
    if problem["type"] == "missing":
        return invalid(path, "is required")
    wanted = "should be an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    given = problem["input"]
    shown = given[:80] if isinstance(given, str) else given
    return invalid(path, wanted if isinstance(given, list | dict) else f"{wanted}, not {shown!r:.80}")
