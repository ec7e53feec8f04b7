"""The limits on nesting and element counts, which are checked before a request is parsed."""

import json
import sys
from collections import Counter

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay import InvalidRequestError
from kvrelay.api import json_text
from kvrelay.api.limits import element_counts
from kvrelay.api.openai import endpoints
from kvrelay.api.request import MAX_ITEMS, MAX_PARTS, MAX_REQUEST_BYTES
from kvrelay.v1 import kvrelay_pb2 as pb
from tests.support.clusters import assert_clean, local_cluster
from tests.support.http import fetch

TEXTS = st.text('"\\[]{},a', max_size=8)
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def count_containers(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(count_containers, value.values() if isinstance(value, dict) else value))


@settings(deadline=None)
@given(VALUES, st.integers(1, 9))
def test_what_is_inside_a_string_never_counts_wherever_a_step_ends(value, step_bytes):
    body, containers = json.dumps([value]).encode(), count_containers([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(element_counts, "STEP_BYTES", step_bytes)
        patch.setattr(element_counts, "MAX_CONTAINERS", containers)
        element_counts.check_json(body)
        patch.setattr(element_counts, "MAX_CONTAINERS", containers - 1)
        with pytest.raises(InvalidRequestError, match="lists and objects"):
            element_counts.check_json(body)


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [
        (b"[],", 5 << 20, "65,536 lists and objects"),
        (b"[", 64, "64 levels of nesting"),
        (b'"",', 1 << 20, "200,000 strings"),
        (b"0,", 2 << 20, "1,250,000 values"),
    ],
)
def test_a_body_past_a_limit_is_refused_by_name_and_never_parsed(item, count, limit, monkeypatch):
    monkeypatch.delattr(json_text, "pydantic_core")
    with pytest.raises(InvalidRequestError, match=limit):
        endpoints.json_object(b'{"user": [' + item * count + b"0]}")


@pytest.mark.parametrize("padding", [0, json_text.PARSED_AT_ONCE_BYTES])
def test_small_and_large_bodies_are_read_alike(padding):
    fields = {"a": [1, -2.5e3, 2**70, None, True, {"b": "\N{GRINNING FACE}\n"}]}
    for encoded in (json.dumps(fields).encode(), json.dumps(fields, ensure_ascii=False).encode("utf-8-sig")):
        assert endpoints.json_object(bytearray(encoded + b" " * padding)) == fields
    for value in (rb'"\ud800"', rb'"\udc00"', rb'"\ud800\u0041"', b'"\xff"', b"9" * 5000, b"[1,]"):
        with pytest.raises(InvalidRequestError, match="is not JSON"):
            endpoints.json_object(b'{"a": %b}' % value + b" " * padding)


def test_parsing_a_large_body_keeps_returning_to_python_where_the_gil_can_change_hands():
    calls = Counter()
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    try:
        endpoints.json_object(b'{"a": [%b0]}' % (b"1,1.5,{}," * 1000) + b" " * json_text.PARSED_AT_ONCE_BYTES)
    finally:
        sys.setprofile(None)
    assert calls["call"] > 3000


def test_the_largest_real_requests_pass():
    parts = [{"type": "text", "text": "[[{,"}] * (MAX_PARTS // MAX_ITEMS)
    for fields in ({"messages": [{"role": "user", "content": parts}] * MAX_ITEMS}, {"prompt": [7] * (1 << 20)}):
        assert endpoints.json_object(json.dumps(fields).encode()) == fields
    request = pb.GenerateRequest(
        token_ids=[200_000] * (1 << 20),
        messages=[{"role": "user", "content": "hi"}] * MAX_ITEMS,
        logit_bias=dict.fromkeys(range(MAX_ITEMS), 1.0),
    )
    element_counts.check_protobuf(request.SerializeToString(), request.DESCRIPTOR)


async def test_both_protocols_refuse_what_is_past_a_limit_or_malformed(tiny_folder):
    empty_messages = pb.GenerateRequest(messages=[{}]).SerializeToString() * (4 << 20)
    nested_ids = pb.AskRequest(options={"stop_token_ids": [1] * (2 << 20)}).SerializeToString()
    async with local_cluster(tiny_folder, prefill=0) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        for method, encoded, problem in (
            ("Generate", empty_messages, "limit of 100,000 fields"),
            ("Ask", nested_ids, "limit of 1,250,000 values"),
            ("Generate", b"\xff" * 10, "not a valid GenerateRequest"),
            ("Generate", b"\xff" * (1 << 20), "not a valid GenerateRequest"),
        ):
            with pytest.raises(grpc.RpcError, match=problem) as refusal:
                await channel.unary_unary(f"/kvrelay.v1.InferenceService/{method}")(encoded)
            assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        with pytest.raises(InvalidRequestError, match=str(MAX_REQUEST_BYTES)):
            await cluster.client.generate("a" * MAX_REQUEST_BYTES)
        for path in ("/v1/completions", "/v1/contexts"):
            status, body = await fetch(cluster.url + path, b'{"user": [' + b"[]," * (5 << 20) + b"0]}")
            assert status == 400 and "limit of 65,536" in body["error"]["message"]
        await assert_clean(cluster.client)
        assert cluster.service.inputs.bytes.total == 0
