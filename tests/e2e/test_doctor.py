"""`kvrelay doctor` and --require-transport, with the wheel's UCX and with the one that the deploy files install."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvrelay.transport.rdma import adapter_ports, unmet_requirement

pytestmark = pytest.mark.xdist_group("shared_server")

DEPLOY = Path(__file__).parents[2] / "deploy"
needs_ucx = pytest.mark.skipif(not find_spec("ucxx"), reason="ucxx is for Linux only")
needs_no_adapter = pytest.mark.skipif(bool(adapter_ports()), reason="this machine has an RDMA adapter")


def kvrelay(*arguments, wrapper=(), **variables):
    command = [*wrapper, sys.executable, "-m", "kvrelay", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def findings(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return {check["topic"]: check for check in json.loads(done.stdout)["checks"]}


@pytest.mark.slow
@needs_ucx
def test_with_the_wheels_ucx_the_infiniband_modules_are_missing(server):
    found = findings(kvrelay("doctor", "--json", f"--address={server.address}"))
    modules = found["InfiniBand modules"]
    assert (modules["level"], modules["finding"]) == ("warning", "missing") and "install-ucx" in modules["advice"]
    assert found["hand-off"]["finding"].startswith("works over shm") and "RDMA is not" in found["hand-off"]["finding"]
    assert found.keys() >= {"model", "memory", "kernels", "GPU-direct"}


@pytest.mark.slow
@needs_ucx
@pytest.mark.skipif(not any(map(shutil.which, ("micromamba", "mamba", "conda"))), reason="it needs conda-forge")
def test_with_the_deploy_files_ucx_they_are_loaded_and_a_hand_off_works(tmp_path):
    subprocess.run([DEPLOY / "node.sh", "install-ucx"], env=os.environ | {"HOME": str(tmp_path)}, check=True)
    as_on_a_node = ["bash", "-c", f'source "{DEPLOY}/environment.sh" && exec "$@"', "bash"]
    found = findings(kvrelay("doctor", "--json", wrapper=as_on_a_node, HOME=str(tmp_path)))
    assert found["InfiniBand modules"]["finding"].startswith(f"loaded, from {tmp_path}")
    assert str(tmp_path) in found["UCX"]["finding"] and found["hand-off"]["finding"].startswith("works over shm")
    timed = kvrelay(
        "bench", "transfer", "--sizes=1kB", "--require-transport=ucx", wrapper=as_on_a_node, HOME=str(tmp_path)
    )
    assert timed.returncode == 0 and "ucx/" in timed.stdout, timed.stderr


@pytest.mark.slow
def test_a_model_that_does_not_load_is_a_failure(tmp_path):
    done = kvrelay("doctor", tmp_path)
    assert done.returncode == 1 and "failure" in done.stdout and "config.json" in done.stdout


@pytest.mark.slow
@needs_ucx
@needs_no_adapter
@pytest.mark.parametrize("command", ["serve", "bench"])
def test_requiring_rdma_fails_loudly_and_says_what_to_install(tiny_folder, command):
    arguments = ["transfer"] if command == "bench" else [tiny_folder, "--grpc-port=0", "--http-port=0", "--prefill=0"]
    done = kvrelay(command, *arguments, "--require-transport=rdma")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "--require-transport is rdma" in done.stderr.splitlines()[-1] and "install-ucx" in done.stderr


@pytest.mark.parametrize(
    ("transport", "meets"),
    [("tcp", set()), ("ucx/tcp", {"ucx"}), ("ucx/sysv", {"ucx"}), ("ucx/rc_mlx5", {"ucx", "rdma"})],
)
def test_what_meets_a_requirement(transport, meets):
    assert {required for required in ("ucx", "rdma") if unmet_requirement(transport, required) is None} == meets
