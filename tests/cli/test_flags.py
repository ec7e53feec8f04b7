"""Flags and variables mean what the user meant: none is dropped, and a key goes only where it was given for."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import typer
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from typer.testing import CliRunner

from kvrelay.cli.app import build_app
from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc


def run(*arguments, **variables):
    return CliRunner().invoke(build_app(), list(arguments), env=variables, catch_exceptions=False)


def commands(command, path=()):
    if not hasattr(command, "commands"):
        yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


COMMANDS = dict(commands(typer.main.get_command(build_app())))


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_every_command_refuses_a_repeat_of_a_flag_that_takes_one_value(path):
    command = COMMANDS[path]
    options = [flag for flag in command.params if flag.opts[0].startswith("--")]
    single = [flag.opts for flag in options if not (flag.multiple or flag.is_flag)]
    assert single
    for names in single:
        with pytest.raises(InvalidRequestError, match=f"{names[0]}: takes one value, and was given 2 times"):
            command.make_context("kvrelay", [f"{names[0]}=1", names[-1], "2"])


def test_lists_switches_and_values_that_look_like_flags_may_repeat():
    arguments = ["--stop=a", "--stop", "--seed", "--seed=1", "--json", "--json", "--", "--seed"]
    given = COMMANDS["generate",].make_context("kvrelay", arguments).params
    assert (list(given["stop"]), given["seed"], given["prompt"]) == (["a", "--seed"], 1, "--seed")


@pytest.mark.parametrize("flags", [[], ["--gpu", "h100", "--link", "100Gbit"]])
def test_plan_ignores_an_exported_address(flags):
    done = run("plan", "llama-3-70b", *flags, "--json", KVRELAY_ADDRESS="127.0.0.1:1")
    assert json.loads(done.stdout)["calibrated"] is False


@pytest.mark.parametrize(("flags", "sent"), [([], None), (["--api-key=theirs"], "Bearer theirs")])
async def test_a_url_is_reached_directly_with_only_the_key_given_for_it(flags, sent):
    seen = []

    async def refuse(request):
        seen.append(request.headers.get("authorization"))
        return web.Response(status=401)

    (peer := web.Application()).add_routes([web.get("/v1/models", refuse)])
    variables = {"KVRELAY_API_KEY": "mine", "KVRELAY_ADDRESS": "127.0.0.1:1", "KVRELAY_TLS_CA": "absent.pem"}
    variables |= dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), "http://127.0.0.1:1") | {"no_proxy": ""}
    async with HttpServer(peer) as server:
        with pytest.raises(KvrelayError, match="only the key in --api-key"):
            await asyncio.to_thread(run, "bench", "serve", f"--url={server.make_url('')}", *flags, **variables)
    assert seen == [sent]


class KeyRecorder(rpc.ClusterServiceServicer):
    def __init__(self):
        self.keys = []

    def GetStatus(self, request, call):
        self.keys.append(dict(call.invocation_metadata()).get("authorization"))
        return pb.GetStatusResponse(model="m", max_model_len=1, block_tokens=16)


@pytest.mark.parametrize(
    ("exported_address", "flags", "sent"),
    [
        (None, ["--address={second}"], "Bearer mine"),
        ("{first}", [], "Bearer mine"),
        ("{first}", ["--address={first}"], "Bearer mine"),
        ("{first}", ["--address={second}"], None),
        ("{first}", ["--address={second}", "--api-key=theirs"], "Bearer theirs"),
    ],
)
def test_a_key_exported_with_an_address_goes_to_no_other(exported_address, flags, sent):
    recorder = KeyRecorder()
    server = grpc.server(ThreadPoolExecutor(1))
    rpc.add_ClusterServiceServicer_to_server(recorder, server)
    addresses = {name: f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for name in ("first", "second")}
    exported = exported_address and exported_address.format(**addresses)
    server.start()
    try:
        run("status", *(flag.format(**addresses) for flag in flags), KVRELAY_API_KEY="mine", KVRELAY_ADDRESS=exported)
    finally:
        server.stop(None).wait()
    assert recorder.keys == [sent]
