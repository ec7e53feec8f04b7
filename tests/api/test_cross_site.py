"""Web pages cannot use a server that takes callers without a key."""

import aiohttp
import pytest

from kvrelay import PermissionDeniedError
from kvrelay.api.auth import Authenticator
from kvrelay.errors import SetupError
from kvrelay.settings import Settings, load_settings
from tests.support.clusters import local_cluster

BROWSER = {"user-agent": "Mozilla/5.0"}
LOCAL = {"host": "127.0.0.1:8000"}
OPEN = {"host": "0.0.0.0", "allow_anonymous": True, "allow_plaintext": True}
ALLOWED = {"allowed_hosts": "LLM.example.com,other.example.com"}
APP = {"allowed_origins": "https://app.example"}


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, LOCAL),
        ({}, {"host": "[::1]:8000"}),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:8000"}),
        ({}, {"host": "host.docker.internal:8000"}),
        ({}, LOCAL | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}),
        ({}, LOCAL | {"origin": "https://proxy.example.com", "sec-fetch-site": "same-origin"}),
        (ALLOWED, {"host": "llm.example.com", "origin": "https://llm.example.com"}),
        (ALLOWED, LOCAL | {"origin": "http://llm.example.com"}),
        (APP, LOCAL | {"origin": "https://app.example", "sec-fetch-site": "cross-site"}),
        ({"allowed_origins": "*"}, LOCAL | {"origin": "https://page.example"}),
        (OPEN, {"host": "kvrelay.default.svc:8000", "user-agent": "curl/8"}),
        (OPEN, BROWSER | {"host": "10.1.2.3:8000", "origin": "http://10.1.2.3:8000"}),
        ({"api_key": "k"}, {"host": "a.example", "origin": "https://b.example", "authorization": "Bearer k"}),
    ],
)
def test_programs_the_dashboard_and_callers_with_a_key_get_in(settings, headers):
    assert Authenticator(Settings(model="m", **settings)).caller(headers).tenant in ("anonymous", "default")


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, LOCAL | {"origin": "https://page.example"}),
        ({}, LOCAL | {"origin": "null"}),
        ({}, LOCAL | {"origin": "http://127.0.0.1:3000"}),
        ({}, LOCAL | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}),
        ({}, LOCAL | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate", "origin": "null"}),
        ({}, LOCAL | {"origin": "https://page.example", "authorization": "Bearer anything"}),
        ({}, {"host": "page.example:8000"}),
        ({}, {"host": "localhost.page.example"}),
        (ALLOWED, {"host": "page.example"}),
        (APP, LOCAL | {"origin": "http://app.example"}),
        (APP, LOCAL | {"origin": "https://app.example:8443"}),
        (APP, LOCAL | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}),
        (APP, {"host": "page.example", "origin": "https://app.example"}),
        (OPEN, BROWSER | {"host": "page.example:8000"}),
        (OPEN, {"host": "page.example:8000", "origin": "http://page.example:8000"}),
    ],
)
def test_another_origin_or_a_rebound_name_is_refused(settings, headers):
    with pytest.raises(PermissionDeniedError):
        Authenticator(Settings(model="m", **settings)).caller(headers)


def test_origins_may_be_a_json_list_and_must_be_origins():
    listed = load_settings({"model": "m", "allowed_origins": ['["*", "HTTPS://App.example/"]', "http://a:1"]})
    assert listed.allowed_origins == ("*", "https://app.example", "http://a:1")
    for wrong in ("app.example", "https://app.example/chat", "https://*.example", "null", "[*]"):
        with pytest.raises(SetupError, match=r"allowed.origins"):
            load_settings({"model": "m", "allowed_origins": wrong})


async def test_a_page_can_neither_act_nor_read(tiny_folder):
    page = {"host": "page.example", "origin": "http://page.example", "content-type": "text/plain"}
    async with local_cluster(tiny_folder, prefill=0) as cluster, aiohttp.ClientSession(cluster.url) as session:
        for path in ("/v1/contexts", "/v1/completions"):
            async with session.post(path, data=b'{"text": "hi"}', headers=page) as response:
                assert response.status == 403 and "--allowed-hosts" in await response.text()
        for path in ("/v1/contexts", "/v1/cluster", "/metrics", "/dashboard/snapshot"):
            async with session.get(path, headers=page) as response:
                assert response.status == 403
        async with session.post("/v1/contexts", data=b'{"text": "hi"}') as response:
            assert response.status == 200


async def test_an_allowed_origin_may_read_answers_and_errors_and_no_other_may(tiny_folder, monkeypatch):
    page = {"origin": "https://app.example"}
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}

    async def allowed(front, method, path, headers):
        async with aiohttp.request(method, front.url + path, headers=headers) as response:
            return response.status, response.headers.get("access-control-allow-origin")

    async with local_cluster(tiny_folder, prefill=0, api_key="k", **APP) as cluster:
        keyed = page | {"x-api-key": "k"}
        assert await allowed(cluster, "OPTIONS", "/v1/messages", page | preflight) == (200, page["origin"])
        assert await allowed(cluster, "GET", "/v1/models", keyed) == (200, page["origin"])
        assert await allowed(cluster, "GET", "/v1/models", page) == (401, page["origin"])
        assert await allowed(cluster, "GET", "/v1/models", keyed | {"origin": "https://page.example"}) == (200, None)
        monkeypatch.setattr(cluster.service, "status_for", None)
        assert await allowed(cluster, "GET", "/v1/cluster", keyed) == (500, page["origin"])

        by_default = await cluster.add_gateway(prefill=0)
        assert await allowed(by_default, "OPTIONS", "/v1/messages", page | preflight) == (405, None)
