"""Contexts and updated weights survive a restart of a real service."""

import json
import shlex
import subprocess
import sys

import pytest

from kvrelay import Client
from kvrelay.bench.server import ONE_TOKEN_A_STEP, READY, running_server
from tests.support import tiny
from tests.support.updates import version_of

pytestmark = pytest.mark.xdist_group("shared_server")


@pytest.mark.slow
def test_a_detached_service_resumes_its_update_and_serve_offers_it(its_ray, tiny_folder, later, tmp_path):
    ray_flag, variables = its_ray
    flags = [
        ray_flag,
        "--prefill=0",
        "--device=cpu",
        "--dtype=float32",
        "--pool-tokens=64",
        f"--state-dir={tmp_path}/s",
    ]

    def run(*arguments):
        command = [sys.executable, "-m", "kvrelay", *map(str, arguments)]
        return subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    for expected in (tiny_folder, later[0]):
        started = run("serve", tiny_folder, "--detach", "--grpc-port=0", "--http-port=0", *flags)
        address = READY.match(started.replace("Started", "Ready"))[1]
        try:
            run("status", "--wait", f"--address={address}")
            with Client(address) as client:
                assert client.generate("Hello", max_tokens=1).report.weights_version == version_of(expected)
                if expected == tiny_folder:
                    client.update_weights(later[0])
                    client.create_context(tiny.prompt(40, "context"))
        finally:
            run("stop", ray_flag)

    with (
        (tmp_path / "log").open("w") as log,
        running_server(str(tiny_folder), [*flags, ONE_TOKEN_A_STEP], env=variables, stderr=log) as server,
        Client(server.address) as client,
    ):
        assert client.status().weights_version == version_of(tiny_folder)
        [line] = [line for line in (tmp_path / "log").read_text().splitlines() if "To restore the update" in line]
        run(*shlex.split(line.partition(": kvrelay ")[2]), f"--address={server.address}")
        assert client.status().weights_version == version_of(later[0])
        usage = json.loads(run("context", "usage", "--json", f"--address={server.address}"))
        assert [(row["tenant"], row["tokens"]) for row in usage["tenants"]] == [("anonymous", 40)]
