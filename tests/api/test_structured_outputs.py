"""Structured output from end to end. The model is random, so only the grammar can make an answer valid."""

import asyncio
import itertools
import json
import re

import jsonschema
import pytest

from kvrelay import InvalidRequestError
from kvrelay.api.formats import lark
from kvrelay.engine import masks
from tests.support import tiny
from tests.support.clusters import assert_clean, local_cluster
from tests.support.http import fetch
from tests.support.schemas import random_schema

MESSAGES = [{"role": "user", "content": "Answer in JSON."}]
CLOSERS = dict.fromkeys((*b'"]},', tiny.EOS), 4.0)
"""This bias makes a random model end its strings and numbers soon."""


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, pool_tokens=16_384) as cluster:
        yield cluster


async def post(cluster, path, **body):
    status, answer = await fetch(cluster.url + path, json.dumps({"model": "tiny"} | body).encode())
    assert status == 200, (answer, body)
    return answer


async def over_grpc(cluster, schema, route, seed):
    options = {"structured_outputs": {"json": schema}, "logit_bias": CLOSERS, "max_tokens": 400}
    [choice] = (await cluster.client.generate("JSON:", route=route, seed=seed, **options)).choices
    return choice.text, choice.finish_reason == "stop"


async def as_completion(cluster, schema, route, seed):
    body = {"structured_outputs": {"json": json.dumps(schema)}, "logit_bias": CLOSERS, "max_tokens": 400, "seed": seed}
    [choice] = (await post(cluster, "/v1/completions", prompt="JSON:", kvrelay={"route": route}, **body))["choices"]
    return choice["text"], choice["finish_reason"] == "stop"


async def as_chat(cluster, schema, route, seed):
    body = {"messages": MESSAGES, "logit_bias": CLOSERS, "max_tokens": 400, "seed": seed, "kvrelay": {"route": route}}
    described = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    [choice] = (await post(cluster, "/v1/chat/completions", response_format=described, **body))["choices"]
    return choice["message"]["content"], choice["finish_reason"] == "stop"


async def as_response(cluster, schema, route, seed):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    body = {"input": MESSAGES, "max_output_tokens": 400, "kvrelay": {"route": route}}
    answer = await post(cluster, "/v1/responses", text=text, **body)
    return answer["output"][0]["content"][0]["text"], answer["status"] == "completed"


async def as_message(cluster, schema, route, seed):
    config = {"format": {"type": "json_schema", "schema": schema}}
    body = {"messages": MESSAGES, "max_tokens": 400, "kvrelay": {"route": route}}
    answer = await post(cluster, "/v1/messages", output_config=config, **body)
    return answer["content"][0]["text"], answer["stop_reason"] == "end_turn"


@pytest.mark.slow
async def test_no_finished_answer_is_invalid_under_any_schema_api_or_route(cluster):
    apis = (over_grpc, as_completion, as_chat, as_response, as_message)
    ways = itertools.cycle(itertools.product(apis, ("local", "remote", "stay")))
    cases = [(random_schema(seed), seed, *next(ways)) for seed in range(450)]
    answers = await asyncio.gather(*(ask(cluster, schema, route, seed) for schema, seed, ask, route in cases))
    finished = [(case[0], text) for case, (text, has_finished) in zip(cases, answers, strict=True) if has_finished]
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len(finished) >= 350
    await assert_clean(cluster.client)


async def test_each_kind_of_constraint_gives_the_same_valid_answer_on_every_route(cluster):
    kinds = [
        ({"choice": ["yes", "no", "ça dépend"]}, "yes|no|ça dépend"),
        ({"regex": r"[0-9]{3}-[a-c]{2,9}"}, r"[0-9]{3}-[a-c]{2,9}"),
        ({"grammar": 'root ::= "<" ("ab" | "c"){2,6} ">"'}, "<(ab|c){2,6}>"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ]
    for outputs, pattern in kinds:
        options = {"structured_outputs": outputs, "seed": 3, "n": 3, "logit_bias": CLOSERS, "max_tokens": 400}
        local, remote = [await cluster.client.generate("?", route=route, **options) for route in ("local", "remote")]
        assert local.choices == remote.choices
        assert all(re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop" for choice in local.choices)


async def test_a_grammar_that_a_worker_gives_up_on_fails_its_request_without_a_retry(cluster, monkeypatch, caplog):
    monkeypatch.setattr(masks, "MAX_EXCESS_S", -1)
    with pytest.raises(InvalidRequestError, match="the grammar cannot be followed any further") as refusal:
        await cluster.client.generate("?", structured_outputs={"regex": "a+"}, route="remote")
    assert refusal.value.field == "structured_outputs"
    assert 'kvrelay_requests_total{outcome="invalid"} 1' in cluster.service.gateway.metrics.exposition(None).decode()
    assert "moves after" not in caplog.text
    await assert_clean(cluster.client)


async def test_one_request_has_a_limit_on_the_time_for_all_of_its_schemas(cluster, monkeypatch):
    monkeypatch.setattr(lark, "MAX_SCHEMAS_S", -1)
    with pytest.raises(InvalidRequestError, match="tools: have schemas that take longer than the limit"):
        await cluster.client.generate(MESSAGES, tools=[{"name": "f"}], tool_choice="required")


async def test_a_schema_that_cannot_be_enforced_is_refused_under_the_callers_field_name(cluster):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tools = [{"function": {"name": "a"}}, {"function": {"name": "b", "parameters": schema, "strict": True}}]
    bodies = {
        "response_format.json_schema.schema": {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}
        },
        "structured_outputs.json": {"structured_outputs": {"json": schema}},
        "tools[1].function.parameters": {"tools": tools},
    }
    for field, body in bodies.items():
        url = f"{cluster.url}/v1/chat/completions"
        status, answer = await fetch(url, json.dumps({"messages": MESSAGES} | body).encode())
        assert (status, answer["error"]["param"]) == (400, field) and "uniqueItems" in answer["error"]["message"]
    with pytest.raises(InvalidRequestError, match=r"structured_outputs\.json: .*uniqueItems"):
        await anext(cluster.client.ask("A document.", "Why?", structured_outputs={"json": schema}))
