"""Offline checks of the deploy files. `make test-ray-up` really runs on-premises.yaml."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import botocore.session
import botocore.validate
import pytest
import yaml
from googleapiclient.discovery_cache import get_static_doc

from kvrelay.cluster.nodes import role_resource
from kvrelay.results import ROLES
from kvrelay.settings import Settings, load_settings

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"


class Node:
    """A home folder with the deploy files in it. Its `kvrelay` only prints the keys that it is given."""

    def __init__(self, home):
        self.home = home
        ignored = shutil.ignore_patterns("secrets.env", "authority")
        self.deploy = shutil.copytree(DEPLOY, home / ".kvrelay/source/deploy", ignore=ignored)
        (programs := home / ".kvrelay/venv/bin").mkdir(parents=True)
        for name, script in (
            ("python", f'"{sys.executable}" "$@"'),
            ("kvrelay", "printenv KVRELAY_{API,OPERATOR}_KEY"),
        ):
            (programs / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (programs / name).chmod(0o755)
        self._path = f"{programs}:{os.defpath}"

    def run(self, script, **variables):
        variables |= {"HOME": str(self.home), "DEPLOY": str(self.deploy), "PATH": self._path, "PYTHONPATH": str(ROOT)}
        return subprocess.check_output(["bash", "-ec", script], env=variables, stdin=subprocess.DEVNULL, text=True)

    def served_keys(self, before="", **variables):
        return set(self.run(f"{before} $DEPLOY/node.sh serve", **variables).split())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def read(name):
    return yaml.safe_load((DEPLOY / f"{name}.yaml").read_text())


def kubernetes(kind):
    return next(item for item in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text()) if item["kind"] == kind)


def pods():
    cluster = kubernetes("RayCluster")["spec"]
    return [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def node_configs(name):
    return [kind["node_config"] for kind in read(name)["available_node_types"].values()]


@pytest.mark.parametrize("name", ["on-premises", "aws", "gcp"])
def test_ray_accepts_the_file_and_it_copies_all_that_an_install_needs(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read(name))
    validate_config(config)
    assert config["file_mounts"] == read("on-premises")["file_mounts"]
    assert all((ROOT / path).exists() for path in config["file_mounts"].values())


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_cloud_has_a_node_type_for_each_role(name):
    types = read(name)["available_node_types"]
    assert [list(types[role]["resources"]) for role in ROLES] == [[role_resource(role)] for role in ROLES]


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_cloud_runs_on_the_machine_itself_as_a_list_of_hosts_does(name):
    """In a container, mounts of single files keep their old content, and the state folder goes with the container."""
    config, hosts = read(name), read("on-premises")
    assert "docker" not in config and config["setup_commands"] == hosts["setup_commands"]
    assert {"g++", "python3-venv"} <= set(config["initialization_commands"][-1].split())


def test_the_head_on_ec2_needs_no_access_to_ssm_and_no_port_is_opened():
    assert all(config["ImageId"].startswith("ami-") for config in node_configs("aws"))
    assert "security_group" not in read("aws")["provider"]


def test_compute_engines_nodes_are_on_a_network_of_their_own():
    subnetwork = f"regions/{read('gcp')['provider']['region']}/subnetworks/kvrelay"
    assert {config["networkInterfaces"][0]["subnetwork"] for config in node_configs("gcp")} == {subnetwork}


def test_ec2_would_take_each_node_config():
    shape = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for config in node_configs("aws"):
        botocore.validate.validate_parameters(config | {"MinCount": 1, "MaxCount": 1}, shape)
        assert config["InstanceType"] in shape.members["InstanceType"].enum


def test_compute_engine_knows_each_key_of_each_node_config():
    schemas = json.loads(get_static_doc("compute", "v1"))["schemas"]

    def check(value, schema):
        schema = schemas[schema["$ref"]] if "$ref" in schema else schema
        if isinstance(value, dict):
            for key, inner in value.items():
                check(inner, schema["properties"][key])
        elif isinstance(value, list):
            for item in value:
                check(item, schema["items"])
        else:
            assert value in schema.get("enum", [value])

    for config in node_configs("gcp"):
        check(config, {"$ref": "Instance"})


def test_the_kuberay_manifest_has_a_group_for_each_role_and_sets_only_real_settings():
    cluster, service = kubernetes("RayCluster"), kubernetes("Service")
    groups = cluster["spec"]["workerGroupSpecs"]
    # KubeRay pastes the value into a shell command, so it is quoted twice.
    offered = [json.loads(json.loads(group["rayStartParams"]["resources"])) for group in groups]
    assert offered == [{role_resource(role): 1} for role in ROLES]
    [head] = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert {entry["name"].removeprefix("KVRELAY_").lower() for entry in head["env"]} <= Settings.model_fields.keys()
    defaults = Settings(model="m")
    assert [port["port"] for port in service["spec"]["ports"]] == [defaults.http_port, defaults.grpc_port]
    assert cluster["spec"]["rayVersion"] == version("ray")


def test_kuberays_init_container_gets_the_token_from_env():
    for pod in pods()[1:]:
        variables = {entry["name"]: entry for entry in pod["containers"][0]["env"]}
        assert variables["RAY_AUTH_TOKEN"]["valueFrom"] == {
            "secretKeyRef": {"name": "kvrelay", "key": "RAY_AUTH_TOKEN"}
        }


def test_the_state_folder_is_on_a_volume_in_every_pod_and_in_the_image(monkeypatch):
    monkeypatch.setenv("HOME", "/home/kvrelay")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    parent = str(Settings(model="m").state_folder.parent)
    volumes = []
    for pod in pods():
        [name] = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == parent]
        volumes += [volume for volume in pod["volumes"] if volume["name"] == name]
    items = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    claims = [item["metadata"]["name"] for item in items if item["kind"] == "PersistentVolumeClaim"]
    assert [volume["persistentVolumeClaim"]["claimName"] for volume in volumes] == claims and len(set(claims)) == 3
    assert f"VOLUME {parent}\n" in (DEPLOY / "Dockerfile").read_text().replace("$HOME", "/home/kvrelay")


def test_only_the_request_ports_are_open_to_other_pods():
    policy = kubernetes("NetworkPolicy")["spec"]
    assert policy["podSelector"] == {"matchLabels": {"ray.io/cluster": kubernetes("RayCluster")["metadata"]["name"]}}
    ports = [{"port": port["port"]} for port in kubernetes("Service")["spec"]["ports"]]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}, {"ports": ports}]


def test_a_pod_makes_a_certificate_that_ray_and_strict_clients_accept(node):
    [certify] = pods()[0]["initContainers"]
    assert all(pod["initContainers"] == [certify] for pod in pods())
    node.run("python $DEPLOY/certificates.py authority $DEPLOY/authority")
    first = (node.deploy / "authority/ca.pem").read_bytes()
    node.run("python $DEPLOY/certificates.py authority $DEPLOY/authority")
    node.run(certify["command"][-1], FQ_RAY_IP="head.example", NAMESPACE="shop", TLS_NAMES="a.example,192.0.2.7")

    shown = node.run("source $DEPLOY/environment.sh; printenv RAY_USE_TLS RAY_TLS_{CA_CERT,SERVER_CERT,SERVER_KEY}")
    enabled, authority, certificate, key = shown.split()
    assert enabled == "1" and Path(authority).read_bytes() == first
    assert not any(Path(file).stat().st_mode & 0o77 for file in (key, node.deploy / "authority/ca.key"))
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
    client = ssl.create_default_context(cafile=authority)
    for context in (server, client):
        context.load_cert_chain(certificate, key)
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
    for name in ("127.0.0.1", "head.example", "kvrelay.shop.svc", "a.example", "192.0.2.7"):
        shake_hands(server, client, name)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(server, client, "another.example")


def shake_hands(server, client, name):
    inbound, outbound = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(inbound, outbound, server_hostname=name), server.wrap_bio(outbound, inbound, True)
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    for end in ends:
        end.do_handshake()


def test_the_environment_keeps_kuberays_timeout_and_any_setting_of_the_operators(node):
    show = "source $DEPLOY/environment.sh; echo $RAY_gcs_rpc_server_reconnect_timeout_s $RAY_health_check_period_ms"
    assert node.run(show, RAY_gcs_rpc_server_reconnect_timeout_s="600", RAY_health_check_period_ms="5") == "600 5\n"
    assert node.run(show) == "1000\n"


def test_the_environment_adds_loopback_to_the_hosts_that_need_no_proxy(node):
    show = "source $DEPLOY/environment.sh; source $DEPLOY/environment.sh; printenv no_proxy"
    assert node.run(show, NO_PROXY="corp.example") == "corp.example,127.0.0.1,::1,localhost\n"


def test_a_revoked_key_never_returns(node):
    secrets = node.deploy / "secrets.env"
    generated = node.served_keys()
    assert node.served_keys() == generated
    secrets.write_text("API_KEYS=shop:one\nOPERATOR_KEYS=two\n")
    secrets.chmod(0o644)
    assert node.served_keys() == {"shop:one", "two"} and secrets.stat().st_mode & 0o777 == 0o600
    # The shell read the file before it was emptied, as one that an operator has left open does.
    fresh = node.served_keys(before="source $DEPLOY/environment.sh; : >$DEPLOY/secrets.env;")
    assert len(fresh) == 2 and not fresh & (generated | {"shop:one", "two"})
    assert node.served_keys(API_KEYS="from-kubernetes", OPERATOR_KEYS="too") == {"from-kubernetes", "too"}


def test_the_firewall_admits_the_listed_hosts_and_the_request_ports(node):
    rules = node.run("python $DEPLOY/firewall.py $DEPLOY/kvrelay.yaml 192.0.2.10 fd00::2", KVRELAY_GRPC_PORT="50099")
    *admitted, last = [line for line in rules.splitlines() if line.endswith(("accept", "drop"))]
    assert {"ip saddr 192.0.2.10 accept", "ip6 saddr fd00::2 accept", "tcp dport 50099 accept"} <= set(admitted)
    assert last.endswith("drop")


def test_the_image_has_a_compiler_for_the_kernels_and_fails_without_them():
    text = (DEPLOY / "Dockerfile").read_text()
    assert re.search(r"^FROM \S+-bookworm$", text, re.MULTILINE) and "import kvrelay.kernels._vector" in text


def test_the_image_copies_files_that_exist_and_brings_ucx():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    copied = [path for line in lines if line.startswith("COPY --chown") for path in line.split()[2:-1]]
    assert copied and all((ROOT / path).exists() for path in copied)
    assert any("node.sh install-ucx" in line for line in lines)


def test_the_service_file_is_valid_with_the_flags_that_the_head_adds():
    flags = {"api_key": "k", "ray_address": "auto", "by_role": True, "detach": True}
    settings = load_settings(flags, DEPLOY / "kvrelay.yaml")
    assert settings.host == "0.0.0.0" and settings.tls_cert and not settings.allow_plaintext


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [([], 2, "node.sh install"), (["join", "both"], 1, "should be prefill or decode, not both")],
)
def test_the_node_script_refuses_bad_arguments_before_it_does_anything(tmp_path, arguments, status, problem):
    variables = {"HOME": str(tmp_path), "RAY_HEAD_IP": "127.0.0.1", "PATH": os.defpath}
    done = subprocess.run([DEPLOY / "node.sh", *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == status and problem in done.stderr and not list(tmp_path.iterdir())
