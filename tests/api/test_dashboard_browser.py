"""The dashboard in a real browser."""

import re

import pytest
import pytest_asyncio
from playwright.async_api import expect
from tokenizers import Tokenizer

from kvrelay import AsyncClient
from kvrelay.api.dashboard.history import ENDED_KEPT
from tests.support import tiny
from tests.support.browser import chromium, visit
from tests.support.clusters import GREEDY, SPLIT, Brake, assert_clean, fail_steps, local_cluster
from tests.support.engines import fix_costs
from tests.support.http import fetch

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

HOSTILE = '<img src=x onerror="alert(1)"><script>alert(2)</script>'
HOSTILE_TOKEN = tiny.LONG + 1
KEYS = {"api_key": ["red:red-key", "blue:blue-key"], "operator_key": ["root-key"], "metrics_key": ["chart-key"]}
SNAPSHOTS = "**/dashboard/snapshot*"
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def _brakes_may_hold_for_long(monkeypatch):
    monkeypatch.setattr("kvrelay.engine.watchdog.HANG_S", 1e9)


@pytest.fixture(scope="module")
def hostile_folder(tmp_path_factory):
    """A model that answers every chat with markup."""
    folder = tiny.save(tiny.scripted_model([ord("]"), HOSTILE_TOKEN, tiny.EOS]), tmp_path_factory.mktemp("hostile"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([HOSTILE])
    tiny.save_tokenizer(tokenizer, folder)
    return folder


async def send(page, prompt, route="auto", restore="auto", max_tokens=8):
    await page.get_by_label("Route").select_option(route)
    await page.get_by_label("Restore").select_option(restore)
    await page.get_by_label("Max tokens").fill(str(max_tokens))
    await page.get_by_label("Temperature").fill("0")
    await page.get_by_label("Send a prompt").fill(prompt)
    await page.keyboard.press("Enter")


async def enter_key(page, key):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


def rows(page):
    return page.locator("#requests details")


def worker(page, name):
    return page.locator(f'#workers [data-key="{name}"] td')


async def test_a_prompt_is_drawn_as_it_runs_with_the_workers_and_the_link_that_it_uses(browser, multi_head_folder):
    async with local_cluster(multi_head_folder) as cluster, visit(browser, cluster.url) as page:
        await expect(page.locator("#health")).to_have_text("ready")
        [link] = (await cluster.client.status()).links
        await expect(page.locator("#links")).to_contain_text(re.compile(f"→ decode-0{link.transport}.*bit/s"))
        prefill, decode = Brake(cluster.workers["prefill-0"]), Brake(cluster.workers["decode-0"])
        await send(page, "a long prompt " * 20, route="remote", restore="hidden")
        await expect(page.locator("#details .bar.prefill.awaited")).to_be_visible()
        await expect(worker(page, "prefill-0")).to_contain_text(["prefill-0", "prefill", "ready", "1", "0", "7% of"])
        prefill.release()
        await expect(page.locator("#details .bar.projection.awaited")).to_be_visible()
        decode.release()
        await expect(rows(page)).to_contain_text(["finished"])
        details = page.locator("#details")
        await expect(details.locator(".lane")).to_contain_text(["queue", "prefill", "transfer", "projection", "decode"])
        await expect(details.locator(".awaited")).to_have_count(0)
        await expect(details).to_contain_text("as asked, first token from prefill-0")
        await expect(details.locator("tbody tr")).to_have_text([re.compile(r"[a-z]+([\d.]+ m?s){2}")] * 3)
        await expect(details.get_by_text("queue", exact=True)).to_have_count(1)
        await expect(page.locator('#latency [data-key="ttft"]')).to_contain_text("median")


async def test_a_pipelined_prompt_is_drawn_with_a_row_for_each_stage(browser, tiny_folder, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.stage_restore.MIN_PATIENCE_S", 60)
    monkeypatch.setattr("kvrelay.gateway.pipeline.COPY_RESERVE_TIMEOUT_S", 60)
    async with local_cluster(tiny_folder, pipelines=True) as cluster, visit(browser, cluster.url) as page:
        for name, each in cluster.workers.items():
            fix_costs(each.engine, step_s=1e-3, token_s=1e-3, pair_s=1e-9)
            cluster.service.gateway.workers[name].costs = each.engine.scheduler.costs
        await send(page, "a long prompt " * 60)
        await expect(rows(page)).to_contain_text(["finished"])
        await expect(page.locator("#details")).to_contain_text("pipelined")
        for name in cluster.workers:
            await expect(page.locator(f'#details .lane[data-key="prefill {name}"]')).to_contain_text(f"on {name}")


async def test_markup_in_a_prompt_an_answer_an_error_and_the_models_name_stays_text(browser, hostile_folder):
    async with local_cluster(hostile_folder, served_model_name=HOSTILE) as cluster, visit(browser, cluster.url) as page:
        await expect(page.locator("#model")).to_have_text(HOSTILE)
        await send(page, HOSTILE)
        await expect(page.locator("#answer")).to_have_text(HOSTILE)
        await expect(page.get_by_role("button", name="Send")).to_be_visible()
        await expect(page.locator("#answer-end")).to_be_empty()
        for each in cluster.workers.values():
            fail_steps(each, HOSTILE)
        await send(page, HOSTILE, route="local")
        await expect(page.locator("#prompt-problem")).to_contain_text(HOSTILE)
        await expect(rows(page).first).to_contain_text(HOSTILE)
        assert await page.locator("body img, body script").count() == 1  # the logo
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("text => document.body.innerHTML = text", HOSTILE)


async def test_the_box_shows_a_refusal_can_be_stopped_and_needs_no_chat_template(browser, tmp_path):
    folder = tiny.save(tiny.random_model(), tmp_path)
    (folder / "chat_template.jinja").unlink()
    async with local_cluster(folder, prefill=0) as cluster, visit(browser, cluster.url) as page:
        await send(page, "hello", route="remote")
        await expect(page.locator("#prompt-problem")).to_contain_text("remote needs a prefill worker")
        brake = Brake(cluster.workers["decode-0"], steps=1)
        await send(page, "hello", max_tokens=500)
        await expect(page.locator("#details .bar.decode")).to_be_visible()
        await page.get_by_role("button", name="Stop").click()
        await expect(rows(page)).to_contain_text(["cancelled"])
        await expect(page.locator("#prompt-problem")).to_be_empty()
        brake.release()
        await assert_clean(cluster.client)


async def test_a_key_is_asked_for_kept_out_of_addresses_and_shows_its_tenant_alone(browser, tiny_folder):
    async with local_cluster(tiny_folder, **KEYS) as cluster, visit(browser, cluster.url) as page:
        addresses = []
        page.on("request", lambda request: addresses.append(request.url))
        async with AsyncClient(cluster.address, api_key="blue-key") as blue:
            blues = (await blue.generate("hi", max_tokens=2)).report.request_id
        await expect(page.get_by_label("API key")).to_be_focused()
        for key, problem in [("wrong-key", "does not know that key"), ("clé", "printable ASCII")]:
            await enter_key(page, key)
            await expect(page.locator("#key-problem")).to_contain_text(problem)
            await expect(page.locator("main")).to_be_hidden()

        await enter_key(page, "red-key")
        await send(page, "hello")
        await expect(rows(page)).to_contain_text(["finished"])
        await page.reload()
        await expect(page.locator("#caller")).to_have_text("tenant red")
        assert await rows(page).count() == 1 and blues not in await page.content()

        await rows(page).locator("summary").click()
        await page.get_by_label("Send a prompt").fill("red's secret")
        await page.get_by_role("button", name="Forget the key").click()
        await expect(rows(page)).to_have_count(0)
        await enter_key(page, "root-key")
        await expect(page.get_by_label("Send a prompt")).to_have_value("")
        await expect(rows(page).locator("summary")).to_contain_text([" red", " blue"])
        assert not any("-key" in address for address in [*addresses, page.url])


async def test_an_open_row_a_selection_and_the_focus_outlast_newer_requests(browser, tiny_folder):
    async with local_cluster(tiny_folder) as cluster, visit(browser, cluster.url) as page:
        brake = Brake(cluster.workers["decode-0"], steps=1)
        chunks = cluster.client.stream("hello", max_tokens=5, **SPLIT)
        await anext(chunks)
        await rows(page).locator("summary").focus()
        await page.keyboard.press("Enter")
        reason = rows(page).locator(".reasons li").first
        await reason.select_text()
        selected = await reason.text_content()
        brake.release()
        assert [chunk async for chunk in chunks]
        await expect(rows(page)).to_contain_text(["finished"])
        for _ in range(ENDED_KEPT):
            await cluster.client.generate([1], max_tokens=1, **GREEDY)
        await expect(rows(page)).to_have_count(ENDED_KEPT + 1)
        await expect(rows(page).last.locator(".lanes")).to_be_visible()
        await expect(rows(page).last.locator("summary")).to_be_focused()
        assert (await page.evaluate("getSelection().toString()")).strip() == selected


async def test_a_dead_worker_and_a_server_that_goes_and_comes_back_are_shown(browser, tiny_folder):
    async with local_cluster(tiny_folder) as cluster, visit(browser, cluster.url) as page:
        brake = Brake(cluster.workers["decode-0"], steps=1)
        chunks = cluster.client.stream("hello", max_tokens=5, **SPLIT)
        await anext(chunks)
        cluster.workers["decode-0"].close()
        brake.release()
        assert [chunk async for chunk in chunks]
        await expect(worker(page, "decode-0")).to_contain_text(["dead"])
        await expect(page.locator("#health")).to_have_text("degraded")
        await expect(rows(page)).to_contain_text(["It moved: decode-0 was lost"])
        kinds = "marks => [...new Set(marks.map(mark => mark.className))].sort()"
        drawn, explained = [await page.locator(f"#{part} .mark").evaluate_all(kinds) for part in ("requests", "legend")]
        assert drawn == explained == ["mark moved", "mark predicted"]

        await page.route(SNAPSHOTS, lambda route: route.abort("connectionrefused"))
        await expect(page.locator("#notices")).to_contain_text("does not answer")
        await expect(rows(page)).to_have_count(1)
        await cluster.start("decode-0")
        await page.unroute(SNAPSHOTS)
        await expect(page.locator("#health")).to_have_text("ready")
        await expect(page.locator("#notices")).to_be_empty()


async def test_a_hidden_or_paused_page_asks_for_nothing(browser, tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster, visit(browser, cluster.url) as page:
        await page.clock.install()
        await page.reload()
        await expect(page.locator("#health")).to_have_text("ready")
        await page.evaluate("() => { const real = fetch; window.fetch = (...all) => (window.calls++, real(...all)); }")

        async def calls_in_a_minute():
            await page.evaluate("window.calls = 0")
            await page.clock.run_for(60_000)
            return await page.evaluate("window.calls")

        await page.evaluate(SET_HIDDEN, True)
        assert await calls_in_a_minute() == 0
        await cluster.client.generate([1], max_tokens=1)
        await page.evaluate(SET_HIDDEN, False)
        await expect(rows(page)).to_have_count(1)

        await page.get_by_role("button", name="Pause").click()
        assert await calls_in_a_minute() == 0
        await cluster.client.generate([1], max_tokens=1)
        await page.get_by_role("button", name="Resume").click()
        await expect(rows(page)).to_have_count(2)


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
async def test_a_starting_cluster_grows_to_64_workers_within_the_window(browser, tiny_folder, width, scheme):
    options = {"viewport": {"width": width, "height": 800}, "color_scheme": scheme}
    async with local_cluster(tiny_folder) as cluster, visit(browser, cluster.url, **options) as page:
        await cluster.client.generate("hello", max_tokens=3, **SPLIT)
        snapshot = (await fetch(f"{cluster.url}/dashboard/snapshot"))[1]
        status = snapshot["cluster"]
        [one_worker, _], [one_link] = status["workers"], status["links"]
        snapshot["serving"] = False
        status |= {"workers": [], "links": [], "ready": False, "missing": [f"w{n} is joining" for n in range(64)]}
        await page.route(SNAPSHOTS, lambda route: route.fulfill(json=snapshot))
        await expect(page.locator("#health")).to_have_text("starting")
        await expect(page.locator("#notices")).to_contain_text("and 60 more")

        snapshot["serving"] = True
        status["workers"] = [one_worker | {"id": f"w{n}"} for n in range(64)]
        status["links"] = [one_link | {"source": f"w{n // 32}", "target": f"w{32 + n % 32}"} for n in range(1024)]
        await expect(page.locator("#workers-summary")).to_have_text("64 of 64 ready")
        await expect(page.locator("#links tbody tr")).to_have_count(1024)
        await rows(page).locator("summary").click()
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        red = await page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 128) == (scheme == "dark")


async def test_a_tenant_is_told_who_sees_the_cluster_and_a_metrics_key_cannot_send(browser, tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, **KEYS) as cluster, visit(browser, cluster.url) as page:
        await enter_key(page, "red-key")
        await expect(page.get_by_text("need an operator's key or a metrics key")).to_be_visible()
        await expect(page.locator("#health")).to_have_text("ready")
        await expect(page.locator("#workers-card")).to_be_hidden()
        await expect(page.locator("#links-card")).to_be_hidden()

        await page.get_by_role("button", name="Forget the key").click()
        await enter_key(page, "chart-key")
        await expect(page.locator("#caller")).to_have_text("read-only")
        await expect(worker(page, "decode-0").first).to_be_visible()
        await expect(page.locator("#cluster-withheld")).to_be_hidden()
        await expect(page.locator("#prompt-card")).to_be_hidden()


async def test_a_pause_outlasts_the_pages_own_answer_and_hides_no_problem(browser, tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster, visit(browser, cluster.url) as page:
        brake = Brake(cluster.workers["decode-0"], steps=1)
        await send(page, "hello", max_tokens=3)
        await expect(page.locator("#details .bar.decode")).to_be_visible()
        await page.get_by_role("button", name="Pause").click()
        brake.release()
        await expect(page.locator("#answer-end")).to_have_text("The answer was cut off at its limit of 3 tokens.")
        await expect(page.get_by_role("button", name="Send")).to_be_visible()
        await expect(page.locator("#health")).to_have_text("paused")

        await page.route(SNAPSHOTS, lambda route: route.abort("connectionrefused"))
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator("#health")).to_have_text("unreachable")
        await page.get_by_role("button", name="Pause").click()
        await expect(page.locator("#health")).to_have_text("unreachable, paused")
        await expect(page.locator("#notices")).to_contain_text("does not answer")


async def test_a_double_click_sends_or_stops_once_and_escape_stops_from_anywhere(browser, tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster, visit(browser, cluster.url) as page:
        brake, sent = Brake(cluster.workers["decode-0"]), []
        page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
        await page.get_by_label("Send a prompt").fill("hello")
        await page.locator("#send").dblclick()
        await expect(rows(page)).to_contain_text(["running"])
        await expect(page.locator("#send")).to_have_text("Stop")
        await page.locator("h1").click()
        await page.keyboard.press("Escape")
        await expect(rows(page)).to_contain_text(["cancelled"])

        await page.locator("#send").click()
        await expect(rows(page)).to_contain_text(["running", "cancelled"])
        await page.locator("#send").dblclick(delay=50)
        await expect(rows(page)).to_contain_text(["cancelled", "cancelled"])
        brake.release()
        assert len(sent) == 2 and "temperature" not in sent[0]


@pytest.mark.parametrize("width", [390, 1280])
async def test_tables_fit_and_a_notice_stays_in_view_and_moves_no_button(browser, tiny_folder, width):
    options = {"viewport": {"width": width, "height": 600}}
    async with local_cluster(tiny_folder) as cluster, visit(browser, cluster.url, **options) as page:
        await expect(page.locator("#links tbody tr")).to_have_count(1)
        for table in await page.locator(".scroller").all():
            assert await table.evaluate("table => table.scrollWidth <= table.clientWidth")
        place = await page.locator("#send").bounding_box()
        cluster.workers["prefill-0"].close()
        await expect(page.locator("#health")).to_have_text("degraded")
        assert await page.locator("#send").bounding_box() == place
        await page.route(SNAPSHOTS, lambda route: route.abort("connectionrefused"))
        await expect(page.locator("#health")).to_have_text("unreachable")
        assert await page.locator("#send").bounding_box() == place
        for top in (0, 200, 10_000):
            await page.evaluate("top => scrollTo(0, top)", top)
            await expect(page.get_by_text("does not answer")).to_be_in_viewport(ratio=1)
