"""Tiny models for the tests of tool calls and reasoning, and a tool whose calls are short even when they are random."""

from tests.support import real_templates, tiny

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
KEYS = {"api_key": ["red:red-key", "blue:blue-key"]}


def random_caller(folder):
    """Save a random model whose template has tools."""
    return real_templates.save("qwen2.5", folder, tiny.random_model(max_position_embeddings=2048))


def scripted_reasoner(folder):
    """Save a model that reasons "hm" if its template lets it, and answers "OK!"."""
    script = real_templates.tokenizer("qwen3").encode("\n<think>hm</think>\n\nOK!<|im_end|>", add_special_tokens=False)
    return real_templates.save("qwen3", folder, tiny.scripted_model(script))


def is_weather_call(arguments):
    return arguments.keys() == {"city", "metric"} and arguments["city"] in ("Oslo", "Lima")
