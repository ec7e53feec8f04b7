"""kvrelay's commands and third-party clients work against a real server."""

import json
import re
import shutil
import subprocess
import sys

import grpc
import openai
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvrelay import Client

pytestmark = pytest.mark.xdist_group("shared_server")

SAY_A = {"max_tokens": 3, "logit_bias": {"97": 100}}


def kvrelay(server, *arguments, typed=b""):
    command = [sys.executable, "-m", "kvrelay", *arguments, f"--address={server.address}"]
    done = subprocess.run(command, input=typed, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_generate_prints_the_answer_alone_and_the_report_beside_it(server):
    with Client(server.address) as client:
        expected = client.generate("hé\n", max_tokens=9, seed=3).text
    status, answer, report = kvrelay(
        server,
        "generate",
        "-",
        "--route=remote",
        "--restore=kv",
        "--max-tokens=9",
        "--seed=3",
        typed="hé\n".encode("utf-8-sig"),
    )
    assert (status, answer) == (0, expected + "\n") and "bytes over" in report
    whole = json.loads(kvrelay(server, "generate", "hé\n", "--max-tokens=9", "--seed=3", "--route=local", "--json")[1])
    assert (whole["choices"][0]["text"], whole["report"]["route"]) == (expected, "local")


def test_a_refusal_is_one_line(server):
    assert kvrelay(server, "generate", "") == (1, "", "kvrelay: prompt: is empty\n")


def test_chat_keeps_its_history(server):
    status, _, reports = kvrelay(server, "chat", "--max-tokens=2", "--system=be brief", typed=b"first\n\nsecond\n")
    first, second = (int(line.split()[1]) for line in reports.splitlines() if line.split()[:1] == ["tokens"])
    assert status == 0 and second >= first + len("[user]second[assistant]")


def test_status_names_the_kernels_and_the_links(server):
    status = json.loads(kvrelay(server, "status", "--json")[1])
    assert status["workers"][0].keys() >= {"id", "role", "state", "node", "pid", "blocks_held"}
    table = kvrelay(server, "status")[1]
    assert status["workers"][0]["kernels"] in table and status["links"][0]["transport"] in table


def test_openais_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        stream = client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "hi"}], stream=True, **SAY_A
        )
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == "aaa"


def test_a_client_that_knows_only_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        method = pool.FindServiceByName("kvrelay.v1.InferenceService").methods_by_name["Generate"]
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = channel.unary_unary(
            "/kvrelay.v1.InferenceService/Generate", request.SerializeToString, response.FromString
        )
        assert call(request(prompt="hi", max_tokens=3, logit_bias={97: 100})).choices[0].text == "aaa"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl(server):
    def grpcurl(*what, body=None):
        data = ["-d", json.dumps(body)] if body else []
        return subprocess.check_output(["grpcurl", "-plaintext", *data, server.address, *what], text=True)

    assert "kvrelay.v1.InferenceService" in grpcurl("list")
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    stream = grpcurl("kvrelay.v1.InferenceService/GenerateStream", body={"prompt": "hi"} | SAY_A)
    assert "".join(re.findall(r'"text": "(.*)"', stream)) == "aaa"
