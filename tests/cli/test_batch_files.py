"""`kvrelay batch` on large files, files for other services, and outputs that hold other weights' answers."""

import json
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from typer.testing import CliRunner

from kvrelay.cli.app import build_app
from kvrelay.cli.batch_lines import Line
from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc


class InstantServer(rpc.InferenceServiceServicer, rpc.ClusterServiceServicer):
    """Answers with no model, so that a test can send thousands of lines and change the weights at a chosen one."""

    def __init__(self):
        self.weights, self.update_at, self.urls = "old", None, set()
        self.before_answer = lambda index: None

    def GetStatus(self, request, call):
        return pb.GetStatusResponse(model="m", max_model_len=1, block_tokens=16, weights_version=self.weights)

    def GenerateBatch(self, requests, call):
        for index, request in enumerate(requests):
            self.before_answer(index)
            self.urls.add(request.openai.url)
            if index == self.update_at:
                self.weights = "new"
            report = {"request_id": "r", "weights_version": self.weights}
            body = {"choices": [{"text": "t", "finish_reason": "stop"}], "kvrelay": report}
            yield pb.GenerateBatchResponse(index=index, openai_body=json.dumps(body))

    def batch(self, *arguments, **options):
        command = ["batch", *map(str, arguments), f"--address=127.0.0.1:{self.port}"]
        return CliRunner().invoke(build_app(), command, catch_exceptions=False, **options)


@pytest.fixture
def server():
    # With its default settings, gRPC widens its flow-control window by what it measures.
    instant, listener = InstantServer(), grpc.server(ThreadPoolExecutor(2), options=[("grpc.http2.bdp_probe", 0)])
    rpc.add_InferenceServiceServicer_to_server(instant, listener)
    rpc.add_ClusterServiceServicer_to_server(instant, listener)
    instant.port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    yield instant
    listener.stop(None).wait()


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "in.txt").write_text("a\nb\nc\n")
    return path


def weights_in(output):
    return [
        json.loads(row)["response"]["body"]["kvrelay"]["weights_version"] for row in output.read_text().splitlines()
    ]


def test_a_run_stops_at_an_update_and_goes_on_only_if_asked(server, file, tmp_path):
    command, server.update_at = (file, "-o", output := tmp_path / "out"), 2
    for _ in ("during the run", "on resuming"):
        with pytest.raises(InvalidRequestError, match="has answers from weights old, and the server has new"):
            server.batch(*command)
        assert weights_in(output) == ["old", "old"]
    assert "1 answered, 2 already there" in server.batch(*command, "--allow-mixed-weights").stderr
    assert weights_in(output) == ["old", "old", "new"]


def test_a_finished_output_is_not_passed_off_as_other_weights_answers(server, file):
    server.batch(file)
    server.weights = "new"
    with pytest.raises(InvalidRequestError, match="--allow-mixed-weights"):
        server.batch(file)


def test_no_other_file_is_replaced_or_left_behind(server, file, tmp_path):
    (neighbour := tmp_path / "out.partial").write_text("mine")
    server.batch(file, "-o", tmp_path / "out")
    with pytest.raises(InvalidRequestError, match="is no answer to this batch"):
        server.batch(file, "-o", tmp_path / "out", "--seed=1")
    assert {path.name for path in tmp_path.iterdir()} == {"in.txt", "out", "out.partial"}
    assert neighbour.read_text() == "mine"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_batch(server, file, tmp_path):
    (prefix := tmp_path / "prefix").write_text("p" * 100_000)
    file.write_text(f"{'q' * 30_000}\n" * 800)

    def wait_for_writer(index):
        """No model answers faster than results are written, but on a busy machine this server would."""
        while index > 20 and (tmp_path / "in.txt.results.jsonl").stat().st_size < (index - 20) * 30_000:
            time.sleep(0.001)

    server.before_answer = wait_for_writer
    tracemalloc.start()
    try:
        assert "800 answered" in server.batch(file, f"--prefix={prefix}").stderr
        assert "800 already there" in server.batch(file, f"--prefix={prefix}").stderr
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6  # The prompts are 24 MB, as are the results, and the requests are 104 MB.


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"url": "/chat/completions"}, "/v1/chat/completions"),
        ({"url": "/v4/chat/completions/", "method": "post"}, "/v1/chat/completions"),
        ({"url": "https://example.com/openai/chat/completions?api-version=1"}, "/v1/chat/completions"),
        ({"url": "completions"}, "/v1/completions"),
        ({}, "/v1/chat/completions"),
        ({"url": "/v1/embeddings"}, "/v1/embeddings"),
    ],
)
def test_other_services_spellings_of_a_route_are_understood(server, tmp_path, fields, sent):
    line = json.dumps({"custom_id": "a", "body": {"messages": []}} | fields)
    assert server.batch("-", "-o", tmp_path / "out", input=line).exit_code == 0
    assert server.urls == {sent}


@pytest.mark.parametrize("items", [1, 20_000])
def test_a_json_list_is_refused_but_prompts_in_brackets_are_not(server, file, items):
    file.write_text(json.dumps(["prompt"] * items, indent=2))
    with pytest.raises(InvalidRequestError, match="is a JSON list"):
        server.batch(file)
    file.write_text("[1] a\n[2] b\n")
    assert "2 answered" in server.batch(file).stderr


def test_a_result_keeps_the_id_that_earlier_releases_gave_it():
    assert Line(1, "a", "/v1/completions", "{}").digest == "batch_req_8d7aa506f575e6a630945a82"
