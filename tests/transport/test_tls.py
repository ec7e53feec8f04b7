"""TLS between hosts. The tests connect over loopback, and make the transport treat it as a network."""

import asyncio
import contextlib
import os
import ssl

import pytest

from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.followers import Followers
from kvrelay.errors import LinkError, SetupError
from kvrelay.transport import channel as channels
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.channel import Listener, connect
from kvrelay.transport.interfaces import public_address
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.tls import context_for
from kvrelay.transport.wire import Identity
from tests.support import tiny
from tests.support.clusters import SPLIT, local_cluster
from tests.support.engines import reference

HOST, SECRET = "127.0.0.1", b"secret"


@pytest.fixture
def between_hosts(monkeypatch):
    monkeypatch.setattr("kvrelay.transport.tls.is_loopback", lambda _: False)


@pytest.fixture
async def echo_port(between_hosts):
    async def echo(channel):
        while True:
            channel.send(await channel.receive())

    with contextlib.closing(Listener(echo, bytes, SECRET)) as listener:
        yield await listener.start(HOST)


def test_every_address_but_loopback_gets_tls():
    assert [bool(context_for(host, SECRET, True)) for host in ("127.0.0.1", "::1", "10.0.0.1")] == [False, False, True]


async def test_a_message_cannot_be_read_on_the_wire(echo_port):
    seen = bytearray()

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while part := await reader.read(1 << 16):
                seen.extend(part)
                writer.write(part)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(HOST, echo_port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(relay, HOST, 0)) as tap:
        channel = await connect(HOST, tap.sockets[0].getsockname()[1], bytes, SECRET)
        channel.send(b"a private prompt")
        assert await channel.receive() == b"a private prompt"
        channel.close()
    assert seen and b"private" not in seen


async def test_a_peer_of_another_cluster_or_with_no_certificate_is_turned_away(echo_port):
    with pytest.raises(LinkError, match="does not know the cluster's secret"):
        await connect(HOST, echo_port, bytes, b"another cluster's")
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    reader, writer = await asyncio.open_connection(HOST, echo_port, ssl=anonymous)
    with contextlib.closing(writer), pytest.raises((asyncio.IncompleteReadError, OSError)):
        await reader.readexactly(1)


async def test_a_large_payload_waits_for_a_slow_reader_and_arrives_whole(between_hosts):
    payload, sent = os.urandom(1 << 20) * 48, asyncio.Event()

    async def send(channel):
        await channel.stream.send(memoryview(payload))
        sent.set()
        await channel.receive()

    with contextlib.closing(Listener(send, bytes, SECRET)) as listener:
        channel = await connect(HOST, await listener.start(HOST), bytes, SECRET)
        await asyncio.sleep(0.5)
        assert not sent.is_set()
        parts = [await channel.stream.read(size) for size in (7, 70_000, len(payload) - 70_007)]
        assert b"".join(parts) == payload
    with pytest.raises(LinkError):
        await channel.receive()


async def test_a_request_is_handed_off_over_tls(between_hosts, tiny_folder):
    prompt = tiny.prompt(300, "tls")
    async with local_cluster(tiny_folder) as cluster:
        answer = await cluster.client.generate(prompt, max_tokens=4, **SPLIT)
    assert answer.report.tokens.kv == 300
    assert answer.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=4)


async def test_a_listener_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(channels, "HANDSHAKE_S", 0.1)
    silent = await asyncio.get_running_loop().create_server(asyncio.Protocol, HOST, 0)
    with contextlib.closing(silent), pytest.raises(SetupError, match="no answer"):
        await Followers.connect([RankAddress(*silent.sockets[0].getsockname())], HOST, SECRET)


@pytest.mark.parametrize(
    ("hosts", "public"),
    [
        (("10.0.0.1", "192.168.1.2", "100.64.0.3", "fd00::4"), None),
        (("11.0.0.1", "11.0.0.1"), None),
        (("10.0.0.1", "11.0.0.1"), "11.0.0.1"),
    ],
)
def test_only_private_addresses_or_one_host_may_go_unencrypted(hosts, public):
    assert public_address(*hosts) == public


async def test_collectives_and_ucx_are_kept_from_a_host_with_a_public_address():
    """The public address is this end's own, so the test connects only to loopback."""
    with pytest.raises(SetupError, match=r"11\.0\.0\.1 is a public address"):
        await Followers.connect([RankAddress(HOST, 0)], "11.0.0.1", SECRET)

    def agent(required=None):
        return contextlib.closing(
            TransferAgent(Identity("", "", "", ""), SECRET, lambda _: None, RateLimiter(), required=required)
        )

    with agent() as source, agent() as receiver, agent("ucx") as strict:
        peer = await source.start("source", HOST, None)
        for end in (receiver, strict):
            await end.start("receiver", HOST, ucx=object())
            end.host = "11.0.0.1"
        link = await receiver.link_to(peer)
        assert link.transport == "tcp" and "is a public address" in link.fallback
        with pytest.raises(LinkError, match="is a public address"):
            await strict.link_to(peer)
