"""The costliest requests that the limits allow, and some just past them, for `benchmarks.isolation`."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from kvrelay.api.limits.element_counts import MAX_CONTAINERS, MAX_FIELDS, MAX_STRINGS, MAX_VALUES
from kvrelay.api.request import MAX_CHOICES, MAX_ITEMS, MAX_LOGPROBS, MAX_PARTS, MAX_REQUEST_BYTES, MAX_TOOLS
from kvrelay.v1 import kvrelay_pb2 as pb

POSITIONS = 131_072
LONGEST_PROMPT = POSITIONS - 100
FULL = MAX_REQUEST_BYTES - 1000
COMPLETIONS, CHAT, CONTEXTS = "/v1/completions", "/v1/chat/completions", "/v1/contexts"
GENERATE, STREAM, ASK = (f"/kvrelay.v1.InferenceService/{name}" for name in ("Generate", "GenerateStream", "Ask"))
CREATE_CONTEXT = "/kvrelay.v1.ContextService/CreateContext"
MANY_STOPS = [" the" * 255 + f"{number:04}" for number in range(64)]


class Input(NamedTuple):
    name: str
    path: str
    """This is an HTTP route or a gRPC method."""
    build: Callable[[], bytes]
    copies: int = 1
    """This many copies are sent at once."""
    timeout_s: float = 2.0
    """The sender hangs up after this long."""

    @property
    def protocol(self) -> str:
        return "HTTP" if self.path.startswith("/v1/") else "gRPC"


def _json(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


def _ignored(value: bytes) -> bytes:
    """Return a valid request with this JSON in a field that has no effect."""
    return b'{"prompt":"Hello","max_tokens":1,"user":[[%b]]}' % value


def _generate(**fields: Any) -> bytes:
    return pb.GenerateRequest(**fields).SerializeToString()


def _messages(count: int, content: object = "Hello there") -> list[dict[str, object]]:
    return [{"role": "user", "content": content}] * count


def _tokens(count: int, first: int) -> list[int]:
    """Each input has its own `first` token, so that none finds another's prompt in the cache."""
    return [first, *(1000 + index % 9000 for index in range(count - 1))]


def _all_that_parses() -> bytes:
    keys = b",".join(b'"%d":1.5' % number for number in range(MAX_STRINGS - 10))
    floats = b"1.5e-9," * (MAX_VALUES - MAX_STRINGS - 2 * MAX_CONTAINERS)
    return _ignored(b"[]," * (MAX_CONTAINERS - 10) + floats + b"{%b}" % keys)


def _both(name: str, path: str, fields: Callable[[], dict[str, Any]], **options: Any) -> list[Input]:
    """Return the same input for HTTP and for gRPC."""
    return [
        Input(name, path, lambda: _json(**fields()), **options),
        Input(name, GENERATE, lambda: _generate(**fields()), **options),
    ]


def _tools(count: int, parameters: int) -> list[dict[str, Any]]:
    def schema(tool: int) -> dict[str, Any]:
        return {"properties": {f"p{tool}_{number}": {"type": "string"} for number in range(parameters)}}

    return [{"function": {"name": f"tool{tool}", "parameters": schema(tool)}} for tool in range(count)]


def _constrained(name: str, outputs: dict[str, Any], n: int = 1) -> Input:
    fields = {"prompt": "Hi", "structured_outputs": outputs, "n": n, "max_tokens": 200} | BESIDE_THE_STREAM
    return Input(name, COMPLETIONS, lambda: _json(**fields), timeout_s=20)


LONG = {"ignore_eos": True, "max_tokens": 1000}
WIDE = {"ignore_eos": True, "max_tokens": 10_000, "n": MAX_CHOICES}
COSTLY = {"top_p": 0.99, "repetition_penalty": 1.1, "presence_penalty": 0.1, "logprobs": MAX_LOGPROBS}
BESIDE_THE_STREAM = {"kvrelay": {"route": "local"}}
INPUTS = [
    *_both("16 MiB of words", COMPLETIONS, lambda: {"prompt": "word " * (FULL // 5)}),
    *_both("16 MiB of one word, 8 at once", COMPLETIONS, lambda: {"prompt": "a" * FULL}, copies=8, timeout_s=4),
    *_both("16 MiB of emoji", COMPLETIONS, lambda: {"prompt": "\N{GRINNING FACE}" * (FULL // 4)}),
    Input("16 MiB of escapes", COMPLETIONS, lambda: _json(prompt='"\\' * (FULL // 4))),
    *_both("a byte too many", COMPLETIONS, lambda: {"prompt": "a" * MAX_REQUEST_BYTES}),
    *_both("text that fills the context", COMPLETIONS, lambda: {"prompt": " word" * LONGEST_PROMPT}),
    *_both("8,192 messages", CHAT, lambda: {"messages": _messages(MAX_ITEMS), "max_tokens": 1}),
    *_both("8,192 messages of 2 kB", CHAT, lambda: {"messages": _messages(MAX_ITEMS, "<|im_end|>" * 200)}),
    Input(
        "32,768 content parts",
        CHAT,
        lambda: _json(messages=_messages(MAX_ITEMS, [{"type": "text", "text": "a"}] * (MAX_PARTS // MAX_ITEMS))),
    ),
    Input("16 MiB of empty lists", COMPLETIONS, lambda: _ignored(b"[]," * (FULL // 3) + b"0")),
    Input("16 MiB of nesting", COMPLETIONS, lambda: _ignored(b"[" * FULL)),
    Input("the most lists, keys and values", COMPLETIONS, _all_that_parses),
    Input("the same, 8 at once", COMPLETIONS, _all_that_parses, copies=8, timeout_s=4),
    Input(
        "16 MiB of long integers",
        COMPLETIONS,
        lambda: _ignored((b"9" * 4000 + b",") * (FULL // 4001) + b"0"),
        timeout_s=10,
    ),
    Input("16 MiB of empty messages", GENERATE, lambda: _generate(messages=[{}]) * (FULL // 2), timeout_s=10),
    Input("the most fields", GENERATE, lambda: _generate(logit_bias=dict.fromkeys(range(MAX_FIELDS // 4), 1))),
    Input("the most token ids", COMPLETIONS, lambda: _json(prompt=_tokens(MAX_VALUES - 10, 1))),
    Input("the most token ids", GENERATE, lambda: _generate(token_ids=_tokens(MAX_VALUES, 2))),
    Input("16 MiB of token ids", GENERATE, lambda: _generate(token_ids=[1] * FULL)),
    Input("128 prompts of 9,000 ids", COMPLETIONS, lambda: _json(prompt=[_tokens(9000, 9 + n) for n in range(128)])),
    Input("a full context, n=128", GENERATE, lambda: _generate(token_ids=_tokens(LONGEST_PROMPT, 3), n=MAX_CHOICES)),
    *_both("64 stops of 1,024, n=128", COMPLETIONS, lambda: {"prompt": "Hello", "stop": MANY_STOPS, **WIDE}),
    *_both(
        "8,192 biases, n=128",
        COMPLETIONS,
        lambda: {"prompt": "Hello", "logit_bias": dict.fromkeys(range(MAX_ITEMS), 1), **WIDE},
    ),
    Input(
        "8 x 1,000 x 20 logprobs",
        CHAT,
        lambda: _json(messages=_messages(1), n=8, logprobs=True, top_logprobs=MAX_LOGPROBS, **LONG),
        timeout_s=20,
    ),
    Input(
        "8 x 1,000 x 20 logprobs",
        GENERATE,
        lambda: _generate(prompt="Hello", n=8, logprobs=MAX_LOGPROBS, **LONG),
        timeout_s=20,
    ),
    Input("n=128 x 20 logprobs", COMPLETIONS, lambda: _json(prompt="Hi", logprobs=MAX_LOGPROBS, stream=True, **WIDE)),
    Input("n=128 x 20 logprobs", STREAM, lambda: _generate(prompt="Hi", logprobs=MAX_LOGPROBS, **WIDE)),
    Input(
        "every slot, costly sampling",
        COMPLETIONS,
        lambda: _json(prompt="Hi", stream=True, **WIDE | COSTLY | BESIDE_THE_STREAM),
        copies=8,
        timeout_s=8,
    ),
    Input(
        "a full context to its end, n=128",
        COMPLETIONS,
        lambda: _json(prompt=_tokens(LONGEST_PROMPT, 5), n=MAX_CHOICES, max_tokens=8, **BESIDE_THE_STREAM),
        timeout_s=600,
    ),
    Input("512 tools of 100 parameters", CHAT, lambda: _json(messages=_messages(1), tools=_tools(MAX_TOOLS, 100))),
    Input(
        "512 tools, a call required",
        CHAT,
        lambda: _json(messages=_messages(1), tools=_tools(MAX_TOOLS, 4), tool_choice="required", max_tokens=50),
        timeout_s=60,
    ),
    _constrained("a grammar that is slow to convert", {"grammar": "\n" * 400_000 + 'root ::= "a"'}),
    _constrained("a regex with a slow first mask, n=8", {"regex": "(ab){200000}"}, n=8),
    _constrained("a JSON grammar, n=128", {"json_object": True}, n=MAX_CHOICES),
    _constrained("an ambiguous grammar, n=128", {"grammar": "start: t\nt: t t | /[a-zA-Z ]/"}, n=MAX_CHOICES),
    Input(
        "a million prompt logprobs",
        COMPLETIONS,
        lambda: _json(prompt=_tokens(49_000, 6), prompt_logprobs=MAX_LOGPROBS, max_tokens=0),
        timeout_s=120,
    ),
    Input("a context of 16 MiB", CONTEXTS, lambda: _json(text="word " * (FULL // 5))),
    Input("the longest context", CONTEXTS, lambda: _json(tokens=_tokens(LONGEST_PROMPT, 4))),
    Input(
        "a context of 8,192 messages",
        CREATE_CONTEXT,
        lambda: pb.CreateContextRequest(
            messages=[pb.ChatMessage(role="user", content="Hi")] * MAX_ITEMS
        ).SerializeToString(),
    ),
    Input(
        "a question on 120,000 tokens",
        ASK,
        lambda: pb.AskRequest(document="One word. " * 40_000, question="Why?", note_tokens=8).SerializeToString(),
    ),
]
