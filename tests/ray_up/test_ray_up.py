"""A real `ray up` onto three hosts, as docs/deployment.md describes it. The tests run in order, on one cluster."""

import asyncio
import json
import os
import shutil
import socket
import ssl
import sys
import time
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import psutil
import pytest
import yaml

from kvrelay import AsyncClient, AuthenticationError, NotFoundError, UnavailableError
from kvrelay.bench.hosts import Host as BenchHost
from kvrelay.bench.pair import two_workers
from kvrelay.errors import SetupError
from tests.ray_up.hosts import CHECKOUT, KEY, LAUNCHER, SCRATCH, Host, make_network, sh
from tests.support.clusters import GREEDY, SPLIT, assert_clean, eventually, rest_of, until_ready

pytestmark = pytest.mark.timeout(900)

COPY = SCRATCH / "checkout"
AUTHORITY = COPY / "ca.pem"
CLUSTER_FILE = "deploy/on-premises.yaml"
STORY = "Once upon a time, in a land far away, " * 8


def launcher(command, **options):
    """Run a command in the operator's shell, in a copy of the checkout."""
    variables = {
        "HOME": str(SCRATCH / "launcher"),
        "PATH": f"{Path(sys.prefix)}/bin:{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONSAFEPATH": "1",
    }
    return sh(command, cwd=COPY, env=os.environ | variables, **options)


def edit(name, change):
    content = yaml.safe_load((COPY / name).read_text())
    change(content)
    (COPY / name).write_text(yaml.safe_dump(content, sort_keys=False))


@pytest.fixture(scope="module")
def hosts(request):
    make_network()
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "secrets.env", "authority")
    shutil.copytree(CHECKOUT, COPY, ignore=ignored)
    edit(CLUSTER_FILE, lambda cluster: cluster.update(auth={"ssh_user": "root", "ssh_private_key": str(KEY)}))
    shared_folder = {"model": os.environ["RAY_UP_MODEL"], "pool_tokens": 2048, "device": "cpu", "gateways": 2}
    edit("deploy/kvrelay.yaml", lambda service: service.update(shared_folder, speculation="off"))
    (COPY / "deploy/secrets.env").write_text(
        "HF_TOKEN=not-a-token\nOPERATOR_KEYS=root-key\n", "utf-8-sig", newline="\r\n"
    )
    provider = yaml.safe_load((COPY / CLUSTER_FILE).read_text())["provider"]
    addresses = zip(("head", "prefill", "decode"), (provider["head_ip"], *provider["worker_ips"]), strict=True)
    hosts = {name: Host(name, address) for name, address in addresses}
    failures = request.session.testsfailed
    yield hosts
    if request.session.testsfailed > failures:  # The logs vanish with the namespaces.
        for pattern in ("monitor.out", "monitor.err", "raylet.err", "worker-*.err"):
            for log in SCRATCH.glob(f"*/tmp/kvrelay-root/ray/session_2*/logs/{pattern}"):
                print(log, log.read_text()[-2000:], sep="\n")


@pytest.fixture
async def client(hosts):
    async with AsyncClient(f"{hosts['head'].address}:50051", api_key="root-key", tls_ca=AUTHORITY) as client:
        yield client


@pytest.fixture
def kvrelay(hosts):
    flags = f"--address {hosts['head'].address}:50051 --api-key root-key --tls-ca {AUTHORITY}"
    return lambda command, **options: launcher(f"kvrelay {command} {flags}", **options)


def workers_of(host):
    return host.actors("WorkerActor")


def test_ray_up_makes_an_authority_that_the_operator_can_fetch(hosts):
    hosts["head"].power_on()
    hosts["prefill"].power_on()
    launcher(f"ray up --yes {CLUSTER_FILE}")
    launcher(f"ray rsync-down {CLUSTER_FILE} '~/.kvrelay/tls/ca.pem' ca.pem")
    assert "BEGIN CERTIFICATE" in AUTHORITY.read_text()


async def test_with_one_host_unreachable_it_is_named_and_the_other_does_both_jobs(hosts, client, kvrelay):
    async def one_worker():
        return (await client.status()).workers

    await eventually(one_worker, "the reachable host's worker came up", 400)
    waited = kvrelay("status --wait --timeout 2", check=False)
    last = waited.stderr.splitlines()[-1]
    assert waited.returncode == 1 and f"host {hosts['decode'].address} has not joined" in last
    assert "decode-0 is waiting for a decode node" in last
    assert (await client.generate(STORY, max_tokens=4)).report.route == "stay"


async def test_a_host_that_joins_gets_its_roles_worker(hosts, client):
    hosts["decode"].power_on()
    assert "decode-0" in launcher(f"ray exec {CLUSTER_FILE} 'kvrelay status --wait --timeout 400'").stdout
    placed = {worker.role: worker.node for worker in (await client.status()).workers}
    assert placed == {role: hosts[role].address for role in ("prefill", "decode")}
    started = sh("tr '\\0' '\\n' </proc/$(pgrep -x raylet)/environ", *hosts["decode"].wrapper).stdout
    assert "HF_TOKEN=not-a-token\n" in started


async def test_kv_cache_crosses_hosts_over_ucx_past_a_dead_interface_for_callers_with_a_key(hosts, client):
    made = launcher(f"ray exec {CLUSTER_FILE} 'cat ~/.kvrelay/keys.env'").stdout
    key = made.partition("API_KEYS=")[2].split()[0]
    async with AsyncClient(f"{hosts['head'].address}:50051", api_key=key, tls_ca=AUTHORITY) as tenant:
        split = await tenant.generate(STORY, max_tokens=20, **SPLIT)
    assert (split.report.transport, split.report.tokens.kv) == ("ucx/tcp", split.usage.prompt_tokens)
    assert split.text == (await client.generate(STORY, max_tokens=20, route="local", **GREEDY)).text
    async with AsyncClient(f"{hosts['head'].address}:50051", tls_ca=AUTHORITY) as stranger:
        with pytest.raises(AuthenticationError):
            await stranger.generate(STORY)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}).encode()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = Request(f"https://{hosts['prefill'].address}:8000/v1/chat/completions", body, headers)
    with build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=AUTHORITY))).open(
        request
    ) as answer:
        assert answer.status == 200


def test_ray_speaks_tls_and_a_workers_ports_are_open_only_to_the_cluster(hosts):
    head, decode = hosts["head"], hosts["decode"]
    context = ssl.create_default_context(cafile=AUTHORITY)
    context.load_cert_chain(head.home / ".kvrelay/tls/node.pem", head.home / ".kvrelay/tls/node.key")
    context.set_alpn_protocols(["h2"])
    context.wrap_socket(socket.create_connection((head.address, 6379), 10), server_hostname=head.address).close()

    listening = sh("ss --no-header --listening --tcp --numeric --processes", *decode.wrapper).stdout.splitlines()
    ports = [int(line.split()[3].rpartition(":")[2]) for line in listening if "ray::Worker" in line]
    picked = [port for port in ports if port >= 32768]
    assert len(picked) >= 4  # These are the control port, the KV port, the weights' port and UCX's.
    for port in picked:
        sh(f"timeout 10 bash -c ': </dev/tcp/{decode.address}/{port}'", *head.wrapper)
        with pytest.raises(TimeoutError):
            socket.create_connection((decode.address, port), 1)


def test_other_users_of_a_host_can_read_no_secret_and_no_log(hosts):
    private = ".kvrelay .kvrelay/source/deploy/secrets.env .kvrelay/tls/node.key /tmp/kvrelay-root"
    for host in hosts.values():
        assert sh(f"stat --format=%a {private}", *host.wrapper).stdout.split() == ["700", "600", "600", "700"]
        assert sh("realpath -e /tmp/ray/session_latest/logs", *host.wrapper).stdout.startswith("/tmp/kvrelay-root/")


def test_bench_transfer_and_doctor_show_the_real_transport(kvrelay):
    results = json.loads(kvrelay("bench transfer --sizes 4KiB,16MiB --json").stdout)["results"]
    assert {result["transport"] for result in results} == {"ucx/tcp", "tcp"} and len(results) == 12
    assert "works over ucx/tcp" in kvrelay("doctor").stdout
    refused = kvrelay("bench transfer --sizes 4KiB --require-transport rdma", check=False)
    assert refused.returncode == 1 and "runs over ucx/tcp" in refused.stderr


async def test_ucx_held_to_a_dead_interface_names_it_and_falls_back_to_tcp(hosts, tiny_folder):
    for name in ("prefill", "decode"):  # This test's gateway runs on the launcher, which is outside the cluster.
        sh(f"nft insert rule inet kvrelay input ip saddr {LAUNCHER} accept", *hosts[name].wrapper)
    shared = shutil.copytree(tiny_folder, SCRATCH / "tiny")
    ends = tuple(
        BenchHost((), host.address, (*host.wrapper, "env", "UCX_NET_DEVICES=dead0"))
        for host in (hosts["prefill"], hosts["decode"])
    )
    async with two_workers(ends, {"model": str(shared)}) as gateway:
        _, [link] = await gateway.inspect()
    assert link.transport == "tcp" and "dead0" in link.fallback and link.bytes_per_s > 0
    with pytest.raises(SetupError, match="dead0"):
        async with two_workers(ends, {"model": str(shared), "require_transport": "ucx"}):
            pass


async def test_a_killed_gateway_and_controller_come_back_and_find_the_running_workers(hosts, client):
    before = [worker.pid for worker in (await client.status()).workers]
    chunks = client.stream(STORY, max_tokens=1500, **SPLIT)
    first = await anext(chunks)
    for process in hosts["head"].actors("GatewayActor", "Controller"):
        process.kill()
    with pytest.raises(UnavailableError):
        await rest_of(chunks, first)
    async with AsyncClient(f"{hosts['prefill'].address}:50051", api_key="root-key", tls_ca=AUTHORITY) as other:
        await assert_clean(other)
    await asyncio.to_thread(launcher, f"ray exec {CLUSTER_FILE} 'kvrelay status --wait --timeout 200'")
    await until_ready(client)
    assert [worker.pid for worker in (await client.status()).workers] == before


@pytest.mark.parametrize("compact", [None, 2])
async def test_a_context_made_at_one_gateway_is_changed_used_and_deleted_at_another(hosts, client, compact):
    context = await client.create_context(STORY, name="story", compact=compact)
    assert (context.loss is None) == (compact is None)
    async with AsyncClient(f"{hosts['prefill'].address}:50051", api_key="root-key", tls_ca=AUTHORITY) as other:
        assert await other.append_context("story", "there was") == await client.get_context(context.id)
        assert (await other.generate(" a", context="story", max_tokens=2)).usage.cached_tokens >= 64
        await other.delete_context(context.id)
    with pytest.raises(NotFoundError):
        await client.get_context(context.id)


async def test_a_power_cut_mid_stream_loses_no_token_and_the_host_rejoins(hosts, client, kvrelay):
    whole = await client.generate(STORY, max_tokens=150, **SPLIT)
    arrivals, received = [], ()
    async for chunk in client.stream(STORY, max_tokens=150, **SPLIT):
        arrivals.append(time.monotonic())
        received += chunk.token_ids
        if len(arrivals) == 20:
            hosts["decode"].cut_power()
    print(f"The longest wait for a token was {max(map(float.__sub__, arrivals[1:], arrivals)):.2f} s")
    assert received == whole.choices[0].token_ids
    assert (chunk.report.recoveries, chunk.report.decode_worker) == (1, "prefill-0")
    await assert_clean(client)

    hosts["decode"].power_on()
    kvrelay("status --wait --timeout 400")
    assert (await client.generate(STORY[::-1], max_tokens=2, **SPLIT)).report.transport == "ucx/tcp"


async def test_stop_leaves_no_worker_and_the_service_can_be_started_again(hosts, kvrelay):
    kvrelay("stop")
    await eventually(
        lambda: not any(host.actors("WorkerActor", "GatewayActor") for host in hosts.values()),
        "every worker and gateway had gone",
    )
    launcher(f"ray exec {CLUSTER_FILE} '~/.kvrelay/source/deploy/node.sh serve && kvrelay status --wait'")
    assert [len(workers_of(host)) for host in hosts.values()] == [0, 1, 1]


async def test_ray_up_again_brings_new_settings_to_every_host_and_revokes_emptied_secrets(hosts, client):
    edit("deploy/kvrelay.yaml", lambda service: service.update(pool_tokens=1024))
    (COPY / "deploy/secrets.env").write_text("")
    launcher(f"ray up --yes {CLUSTER_FILE}")
    launcher(f"ray exec {CLUSTER_FILE} 'kvrelay status --wait --timeout 400'")
    with pytest.raises(AuthenticationError):
        await client.status()
    assert not any((host.home / ".kvrelay/source/deploy/secrets.env").read_text() for host in hosts.values())
    key = (hosts["head"].home / ".kvrelay/keys.env").read_text().partition("OPERATOR_KEYS=")[2].split()[0]
    async with AsyncClient(f"{hosts['head'].address}:50051", api_key=key, tls_ca=AUTHORITY) as operator:
        assert [worker.blocks_total for worker in (await operator.status()).workers] == [64, 64]


def test_ray_down_leaves_nothing_on_any_host(hosts):
    launcher(f"ray down --yes {CLUSTER_FILE}")
    started = time.monotonic()
    _, left = psutil.wait_procs([process for host in hosts.values() for process in host.processes()], timeout=60)
    print(f"The other hosts followed in {time.monotonic() - started:.0f} s")
    assert not left, [process.cmdline()[:3] for process in left]
