"""Fixtures for real clusters, with `kvrelay serve`, Ray actors and UCX."""

import os

import pytest

from kvrelay import AsyncClient
from kvrelay.bench.server import ONE_TOKEN_A_STEP, running_server

POOL_TOKENS = 768


@pytest.fixture(scope="session")
def server(tiny_folder):
    flags = ["--device=cpu", "--dtype=float32", "--served-model-name=tiny", ONE_TOKEN_A_STEP]
    with running_server(str(tiny_folder), [*flags, f"--pool-tokens={POOL_TOKENS}"]) as server:
        yield server


@pytest.fixture
async def client(server):
    async with AsyncClient(server.address) as client:
        yield client


@pytest.fixture
def its_ray(server):
    """Return the flag and the environment with which to join the server's Ray cluster."""
    raylet = next(process for process in server.processes() if process.name() == "raylet")
    [address] = [flag.split("=")[1] for flag in raylet.cmdline() if flag.startswith("--gcs-address=")]
    shared = {name: value for name, value in raylet.environ().items() if name.startswith(("RAY_AUTH", "RAY_ENABLE"))}
    return f"--ray-address={address}", os.environ | shared
