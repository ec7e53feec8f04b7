"""`kvrelay bench` runs and reports the right fields. These tests do not check speed."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.xdist_group("shared_server")

TRANSPORTS = {"ucx", "tcp"} if find_spec("ucxx") else {"tcp"}


def bench(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "kvrelay", "bench", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("in_cluster", [False, True])
def test_transfer_covers_each_transport_layout_and_size(request, in_cluster):
    where = [f"--address={request.getfixturevalue('server').address}"] if in_cluster else []
    done = bench("transfer", "--sizes=1kB,1MiB", "--json", *where)
    results = json.loads(done.stdout)["results"]
    kinds = {(r["source"], r["target"], r["transport"].split("/")[0], r["layout"], r["bytes"]) for r in results}
    assert len(kinds) == len(results) == len(TRANSPORTS) * 3 * 2 + 2
    assert {kind[2] for kind in kinds} == {"shm", *TRANSPORTS} and all(r["bytes_per_s"] > 0 for r in results)
    assert "Did 1 MiB" in done.stderr


@pytest.mark.slow
def test_restore_times_and_plots_every_restore_method(tiny_folder, tmp_path):
    done = bench(
        "restore", tiny_folder, "--tokens=200", "--rates=50Mbit,unlimited", "--json", "--plot", tmp_path / "r.png"
    )
    points = json.loads(done.stdout)["results"]
    assert sorted((point["limited"], point["tie"]) for point in points) == [(False, False), (True, False), (True, True)]
    assert all(
        point["seconds"].keys() == {"kv", "hidden", "recompute", "auto"} and point["bound_s"] > 0 for point in points
    )
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [
        ("transfer", "--sizes=1GiB"),
        ("transfer", "--sizes=big"),
        ("restore", "--rates=200"),
        ("restore", "--plot=r.txt"),
    ],
)
def test_a_bad_flag_is_named(arguments):
    done = bench(*arguments)
    assert done.returncode == 1 and arguments[1][2:].split("=")[0] in done.stderr and len(done.stderr.splitlines()) == 1
