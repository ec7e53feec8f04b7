"""A command starts fast because it imports only what it needs."""

import pickle
import subprocess
import sys

import pytest

from kvrelay.models.config import read_spec

SERVER_LIBRARIES = {"torch", "transformers", "ray", "numpy", "fastapi", "huggingface_hub", "pydantic_settings", "yaml"}
RUN_COMMAND = "import sys; from kvrelay.cli.app import main; sys.argv[1:] = {!r}; main()"


def imported_by(code):
    """Return the modules that a new process has imported by the time that it exits."""
    report = "import atexit, sys; atexit.register(lambda: print('\\n', *sys.modules))"
    done = subprocess.run([sys.executable, "-c", f"{report}\n{code}"], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_neither_the_server_nor_a_client():
    assert not imported_by(RUN_COMMAND.format(["--help"])) & (SERVER_LIBRARIES | {"grpc", "google.protobuf", "asyncio"})


def test_a_client_command_imports_nothing_of_the_server():
    modules = imported_by(RUN_COMMAND.format(["status", "--tls-ca=absent.pem"]))
    assert "kvrelay.client" in modules and not modules & (SERVER_LIBRARIES | {"rich.console"})


@pytest.mark.slow
def test_serve_starts_ray_and_its_actors_before_it_imports_the_model_libraries():
    code = "import kvrelay.cli.launch, kvrelay.cluster.controller"
    assert not imported_by(code) & {"torch", "transformers", "fastapi"}


@pytest.mark.slow
def test_a_worker_that_is_handed_its_spec_imports_no_transformers(tiny_folder):
    code = f"""
import pickle
from kvrelay.settings import Settings
from kvrelay.worker.process import start_worker
from kvrelay.worker.resources import ResourceShare
settings = Settings(model={str(tiny_folder)!r}, pool_tokens=64, transport="tcp")
spec = pickle.loads({pickle.dumps(read_spec(tiny_folder))!r})
start_worker("decode-0", "decode", settings, ResourceShare("cpu", (), 16 << 30, 0), "127.0.0.1", b"secret", spec=spec)
"""
    assert "transformers" not in imported_by(code)
