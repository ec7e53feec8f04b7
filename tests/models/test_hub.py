"""Models by name, from a stand-in for the hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import huggingface_hub.constants
import pytest

from kvrelay.api.tokenization.tokenizer import read_tokenizer
from kvrelay.cli import launch, serve
from kvrelay.errors import ModelError
from kvrelay.models.hub import locate, resolve_commit, weight_files
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.worker.loading import load_engine, load_shard
from kvrelay.worker.resources import ResourceShare
from tests.support import tiny
from tests.support.engines import load

NAME = "maker/tiny"
SHARE = ResourceShare("cpu", (), 64 << 30, 0.0)


class Hub(ThreadingHTTPServer):
    """It has one repository. As a proxy, it refuses every tunnel."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}

    def push(self, folder, branch="main"):
        commit = sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.branches[branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, revision, *name = self.path.partition("?")[0].partition(f"{NAME}/")[2].split("/")
        commit = self.server.branches.get(revision, revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            content = files[name[0]]
            return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": sha1(content).hexdigest()})
        tree = [{"type": "file", "path": n, "size": len(c), "oid": sha1(c).hexdigest()} for n, c in files.items()]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.reply(403, b"", {})

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    return tiny.save(tiny.random_model(seed=1, max_position_embeddings=512), tmp_path_factory.mktemp("other"))


class ReachedRayError(Exception):
    pass


def settings_that_serve_hands_to_ray(monkeypatch, **flags):
    """Run `serve` without Ray until it would start the workers, and return the settings that they would get."""
    monkeypatch.setattr(launch, "ray_runtime", Mock(side_effect=ReachedRayError))
    monkeypatch.setattr("signal.signal", Mock())
    with pytest.raises(ReachedRayError) as raised:
        serve.command(with_settings=False)(
            model=NAME, grpc_port=0, http_port=0, pool_tokens=64, dtype="float32", **flags
        )
    variables = next(entry.locals for entry in raised.traceback if "requested" in entry.locals)
    launch._read_model(variables["requested"])
    return variables["settings"]


@pytest.mark.parametrize("ray_address", [None, "auto"])
def test_every_later_start_reads_the_commit_that_serve_resolved(
    hub, tiny_folder, other_folder, monkeypatch, ray_address
):
    first = hub.push(tiny_folder)
    settings = settings_that_serve_hands_to_ray(monkeypatch, ray_address=ray_address)
    assert hub.push(other_folder) != first == settings.revision
    assert read_tokenizer(settings).max_positions == tiny.CONTEXT
    assert load_engine("decode-0", settings, SHARE).model.fingerprint == load(tiny_folder).fingerprint
    assert load_shard(settings, SHARE, TensorParallelGroup(1, 2))[0].fingerprint == load(tiny_folder).fingerprint


def test_a_revision_picks_a_branch_or_a_commit(hub, tiny_folder, other_folder, monkeypatch):
    on_branch, on_main = hub.push(other_folder, "next"), hub.push(tiny_folder)
    assert [resolve_commit(NAME, revision) for revision in (None, "next", on_branch)] == [on_main, on_branch, on_branch]
    settings = settings_that_serve_hands_to_ray(monkeypatch, revision="next")
    assert load_engine("decode-0", settings, SHARE).model.fingerprint == load(other_folder).fingerprint


def test_a_revision_that_cannot_be_honoured_is_refused_by_name(hub, tiny_folder):
    hub.push(tiny_folder)
    with pytest.raises(ModelError, match="maker/tiny has no branch, tag or commit v9"):
        resolve_commit(NAME, "v9")
    with pytest.raises(ModelError, match=r"revision is v9, but .* is a folder"):
        resolve_commit(str(tiny_folder), "v9")


def test_a_resolved_commit_is_read_from_the_cache_when_offline(hub, tiny_folder, monkeypatch):
    hub.push(tiny_folder)
    folder = locate(NAME, commit := resolve_commit(NAME, None))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve_commit(NAME, None) == commit and locate(NAME, commit) == folder


def test_a_whole_file_beside_an_index_whose_shards_are_gone(hub, tmp_path):
    for size in ("100KB", "1GB"):
        tiny.random_model().save_pretrained(tmp_path / "model", max_shard_size=size)
    assert "model.safetensors.index.json" in hub.commits[hub.push(tmp_path / "model")]
    [file] = weight_files(locate(NAME))
    assert file.read_bytes() == (tmp_path / "model" / "model.safetensors").read_bytes()


def test_a_proxys_refusal_is_one_line_that_names_it(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"https_proxy": hub.url, "HF_ENDPOINT": hub.url.replace("http", "https"), "HF_HOME": str(tmp_path)}
    environment |= {"HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-m", "kvrelay", "plan", NAME]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode and "Traceback" not in result.stderr
    assert "ProxyError: 403" in result.stderr and "https_proxy" in result.stderr
