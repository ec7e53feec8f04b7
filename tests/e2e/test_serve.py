"""How `kvrelay serve` starts, detaches and stops."""

import asyncio
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kvrelay import AsyncClient, Client, UnavailableError
from kvrelay.bench.server import ONE_TOKEN_A_STEP, running_server
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, eventually, until_ready
from tests.support.engines import reference

pytestmark = pytest.mark.xdist_group("shared_server")


def serve(*arguments):
    return [sys.executable, "-m", "kvrelay", "serve", "--grpc-port=0", "--http-port=0", *map(str, arguments)]


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=0)
    return [process.name() for process in alive if process.status() != psutil.STATUS_ZOMBIE]


async def freeze(process):
    """Suspend a process and wait for it to stop. Its other threads run on until one is scheduled to take the signal."""
    process.suspend()
    await eventually(lambda: process.status() == psutil.STATUS_STOPPED, "the process had stopped")


def test_every_socket_of_every_process_is_on_loopback(server):
    sockets = [connection for process in server.processes() for connection in process.net_connections()]
    hosts = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts and all(host.is_loopback for host in hosts)


def test_rays_processes_are_set_to_contact_nobody(server):
    gcs = next(process for process in server.processes() if process.name() == "gcs_server").environ()
    assert gcs["RAY_USAGE_STATS_ENABLED"] == "0" and gcs["HOME"] != os.environ["HOME"]
    assert Path(gcs["HOME"], "ray_bootstrap_config.yaml").exists()


def test_a_private_cluster_has_no_autoscaler_dashboard_or_idle_worker(server):
    programs = {Path(argument).name for process in server.processes() for argument in process.cmdline()[:3]}
    assert "log_monitor.py" in programs and not programs & {"monitor.py", "dashboard.py", "ray::IDLE"}


@pytest.mark.slow
async def test_ctrl_c_ends_running_requests_and_leaves_no_process(tiny_folder):
    with running_server(str(tiny_folder), ["--prefill=0"], start_new_session=True) as server:
        family = server.processes()
        async with AsyncClient(server.address) as client:
            worker = psutil.Process((await client.status()).workers[0].pid)
            await freeze(worker)
            assert (await client.status()).workers[0].state == "unresponsive"
            worker.resume()
            await until_ready(client)  # On a slow host the gateway has dropped the worker by now, and must reattach.
            chunks = client.stream("hi", n=128, logprobs=20, ignore_eos=True)
            await anext(chunks)
            await freeze(worker)
            for _ in range(2):
                os.killpg(server.process.pid, signal.SIGINT)
                await asyncio.sleep(0.5)
            with pytest.raises(UnavailableError):
                async for _ in chunks:
                    pass
        assert server.process.wait(60) == 0
    assert survivors(family) == []


@pytest.mark.slow
def test_a_killed_prefill_worker_is_survived_and_a_closed_terminal_leaves_no_process(tiny_folder):
    flags = [
        "--device=cpu",
        "--dtype=float32",
        "--kernels=reference",
        "--transport=tcp",
        "--link-limit=80Mbit",
        "--ttft-slo=2s",
        "--tpot-slo=50ms",
    ]
    with running_server(str(tiny_folder), [*flags, ONE_TOKEN_A_STEP]) as server, Client(server.address) as client:
        family, prefill = server.processes(), client.status().workers[0]
        assert (prefill.kernels, client.generate("hi", max_tokens=2, **SPLIT).report.transport) == ("reference", "tcp")
        assert client.status().links[0].bytes_per_s < 2 * 10e6
        if prefill.cores and sys.platform == "linux":
            threads = psutil.Process(prefill.pid).threads()
            [borrowing] = {frozenset(os.sched_getaffinity(thread.id)) for thread in threads}
            assert borrowing >= set(prefill.cores)
        os.kill(prefill.pid, signal.SIGKILL)
        answer = client.generate([1, 2], max_tokens=9, **GREEDY)
        assert answer.choices[0].token_ids == reference(tiny_folder, [1, 2], max_tokens=9)
        server.process.send_signal(signal.SIGHUP)
        server.process.wait(60)
    assert (server.process.returncode, survivors(family)) == (0, [])


@pytest.mark.slow
def test_sigterm_while_ray_starts_leaves_no_process(tiny_folder):
    with subprocess.Popen(serve(tiny_folder)) as process:
        while process.poll() is None and len(family := psutil.Process(process.pid).children(recursive=True)) < 2:
            time.sleep(0.05)
        process.terminate()
        assert (process.wait(60), survivors(family)) == (0, [])


@pytest.mark.slow
def test_a_port_in_use_is_named_before_anything_starts(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = subprocess.run(
            serve(tiny_folder, f"--grpc-port={taken.getsockname()[1]}"), capture_output=True, text=True
        )
    assert done.returncode == 1 and "--grpc-port" in done.stderr and "Ray" not in done.stderr


@pytest.mark.slow
def test_a_workers_refusal_of_the_checkpoint_reaches_the_operator_in_one_line(tiny_folder, tmp_path):
    tiny.edit_config(shutil.copytree(tiny_folder, tmp_path / "model"), num_hidden_layers=4)
    done = subprocess.run(serve(tmp_path / "model", "--prefill=0"), capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("kvrelay: decode-0 did not start: the checkpoint")


async def test_workers_run_at_the_servers_own_priority(server, client):
    workers = (await client.status()).workers
    assert {psutil.Process(worker.pid).nice() for worker in workers} == {psutil.Process(server.process.pid).nice()}


@pytest.mark.slow
def test_a_detached_service_outlives_its_command_is_operated_and_stops_through_ray(its_ray, tiny_folder):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "kvrelay", *arguments], env=variables, capture_output=True, text=True
        )

    flag, variables = its_ray
    start = serve(tiny_folder, flag, "--detach", "--pool-tokens=64", "--api-key=a:one", "--operator-key=two")[3:]
    address = run(*start, "--decode-tp=2").stdout.split()[3].rstrip(",")
    variables |= {"KVRELAY_ADDRESS": address, "KVRELAY_API_KEY": "two"}
    try:
        status = json.loads(run("status", "--wait", "--json").stdout)
        workers = [psutil.Process(rank["pid"]) for worker in status["workers"] for rank in worker["ranks"]]
        assert len(workers) == 3 and "--operator-key" in run("drain", "decode-0", "--api-key=one").stderr
        assert run("drain", "decode-0").stdout == "decode-0 is drained\n"
        assert run("role", "prefill-0", "decode").stdout == "prefill-0 is now a decode worker\n"
    finally:
        stopped = run("stop", flag)
    psutil.wait_procs(workers, timeout=30)
    assert (stopped.stdout, survivors(workers)) == ("Stopped\n", [])
    groups = (
        "import sys; from kvrelay.cluster.runtime import ray_runtime\n"
        "with ray_runtime(sys.argv[1]):\n"
        "    import ray; print([group['state'] for group in ray.util.placement_group_table().values()])"
    )
    listed = subprocess.run(
        [sys.executable, "-c", groups, flag.split("=")[1]], env=variables, capture_output=True, text=True
    )
    assert "['REMOVED']" in listed.stdout
    assert "not ready after 0 s" in run("status", "--wait", "--timeout=0").stderr


@pytest.mark.slow
def test_kvrelay_stop_ends_a_server_in_the_foreground(tiny_folder):
    with running_server(str(tiny_folder), ["--prefill=0"]) as server:
        family = server.processes()
        subprocess.run([sys.executable, "-m", "kvrelay", "stop", f"--address={server.address}"], check=True)
        assert (server.process.wait(60), survivors(family)) == (0, [])


@pytest.mark.slow
def test_it_joins_a_running_ray_cluster_and_takes_only_its_own_workers_away(server, its_ray, tiny_folder):
    flag, variables = its_ray
    flags = [flag, "--pool-tokens=64"]
    with running_server(str(tiny_folder), flags, env=variables) as guest, Client(guest.address) as client:
        assert client.generate("hi", max_tokens=2, **SPLIT).report.tokens.kv == 3
        workers = [psutil.Process(worker.pid) for worker in client.status().workers]
    psutil.wait_procs(workers, timeout=30)
    with Client(server.address) as client:
        assert survivors(workers) == [] and {worker.state for worker in client.status().workers} == {"ready"}
