"""The table of vLLM's fields and routes in docs/api.md says what the server does."""

import re
from pathlib import Path

import pytest

from kvrelay import InvalidRequestError
from kvrelay.api.openai.requests import NEUTRAL_VALUES, WITHOUT_EFFECT, Delivery, parse_chat
from kvrelay.api.request import Options
from kvrelay.api.translation.bodies import KVRELAY_OPTIONS
from tests.support.clusters import local_cluster
from tests.support.http import exchange

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()
STATUSES = {
    name: status
    for names, status in re.findall(r"^\| (.+?) \| (served|ignored|refused) \|", PAGE, re.MULTILINE)
    for name in re.findall("`(.+?)`", names)
}


def fields(status):
    return {name for name in STATUSES if STATUSES[name] == status and not name.startswith("/")}


def test_each_field_has_the_status_that_the_table_gives():
    translated = {"prompt", "messages", "max_completion_tokens", "top_logprobs", "response_format", "reasoning_effort"}
    assert fields("served") == {*Options.model_fields, *Delivery.model_fields, *translated} - set(KVRELAY_OPTIONS)
    assert fields("ignored") == WITHOUT_EFFECT
    assert fields("refused") >= NEUTRAL_VALUES.keys()
    for name in fields("refused"):
        with pytest.raises(InvalidRequestError, match=f"^{name}: is not supported"):
            parse_chat({"messages": [{"role": "user", "content": "hi"}], name: "something"})


async def test_each_route_has_the_status_that_the_table_gives(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        for route in STATUSES.keys() - {name for name in STATUSES if not name.startswith("/")}:
            status, _, _ = await exchange(cluster.url + route, b"{}")
            assert (status == 404) == (STATUSES[route] == "refused"), route
