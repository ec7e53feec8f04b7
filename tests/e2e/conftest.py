"""Real clusters: `kvrelay serve`, Ray actors and UCX."""

import pytest

from kvrelay import AsyncClient
from kvrelay.bench.server import running_server

POOL_TOKENS = 768


@pytest.fixture(scope="session")
def server(tiny_folder):
    flags = ["--device=cpu", "--dtype=float32", "--served-model-name=tiny"]
    with running_server(str(tiny_folder), [*flags, f"--pool-tokens={POOL_TOKENS}"]) as server:
        yield server


@pytest.fixture
async def client(server):
    async with AsyncClient(server.address) as client:
        yield client
