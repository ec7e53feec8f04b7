"""Simulates hosts on one machine. Each has its own network, processes, /tmp and home, and an sshd."""

import os
import shlex
import shutil
import site
import subprocess
import sys
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parents[2]
SCRATCH = Path("/run")
MACHINES_TMP = SCRATCH / "machine-tmp"
KEY = SCRATCH / "key"
LAUNCHER = "192.0.2.1"
TOOLS = Path(os.environ.get("RAY_UP_TOOLS", ""))


def sh(script, *wrapper, check=True, **options):
    done = subprocess.run([*wrapper, "bash", "-ec", script], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{script}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def private_tmp(folder):
    """Return commands that mount this folder over /tmp, and keep the paths there that the tests need."""
    needed = {CHECKOUT, Path(sys.prefix), Path(sys.base_prefix), Path(os.environ["RAY_UP_MODEL"]).parents[2]}
    script = f"mkdir -p {folder}; mount --bind {folder} /tmp\n"
    for path in sorted(path for path in needed if path.is_relative_to("/tmp")):
        source, target = shlex.quote(str(MACHINES_TMP / path.relative_to("/tmp"))), shlex.quote(str(path))
        script += f"mkdir -p {target}; mount --bind {source} {target}\n"
    return script


def make_network():
    """Make an isolated bridge. Ray finds its address by connecting a UDP socket to 8.8.8.8, so that is local."""
    fresh = os.getppid() == 1 and not any(interface.isup for interface in psutil.net_if_stats().values())
    assert fresh, "these are not new namespaces; use `make test-ray-up`"
    sh(f"""
        mount -t tmpfs tmpfs {SCRATCH}
        mkdir -p {MACHINES_TMP} {SCRATCH}/sshd {SCRATCH}/launcher
        mount --bind /tmp {MACHINES_TMP}
        {private_tmp(SCRATCH / "launcher/tmp")}
        ip link set lo up
        ip address add 8.8.8.8/32 dev lo
        ip link add bridge0 type bridge
        ip address add {LAUNCHER}/24 dev bridge0
        ip link set bridge0 up
        ssh-keygen -q -t ed25519 -N '' -f {KEY}
    """)


class Host:
    def __init__(self, name, address):
        self.name, self.address = name, address
        self.home = SCRATCH / name / "home"
        self._machine = None
        self.home.mkdir(parents=True)
        self._share_packages()
        helpers = {path.name: path for path in TOOLS.glob("usr/lib/openssh/sshd-*")}  # parts of sshd since 9.8
        path = f"{Path(sys.base_prefix)}/bin:{os.environ['PATH']}"
        variables = f"PATH={path} LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}"
        (self.home / ".bashrc").write_text(f"export {variables} PIP_NO_INDEX=1 PIP_FIND_LINKS={TOOLS}/wheels\n")
        (self.home.parent / "passwd").write_text(f"root:x:0:0::{self.home}:/bin/bash\nsshd:x:99:99::/run:/bin/false\n")
        (self.home.parent / "shadow").write_text("root:*:1::::::\n")
        (self.home.parent / "sshd_config").write_text(
            f"ListenAddress {address}\nHostKey {KEY}\nAuthorizedKeysFile {KEY}.pub\nStrictModes no\nPidFile none\n"
            + "".join(f"Sshd{name[5:].title()}Path {path}\n" for name, path in helpers.items())
        )

    def power_on(self):
        """Boot the host. It also gets an interface that leads nowhere, which sorts before the real one."""
        folder = self.home.parent
        boot = f"""
            echo; read
            hostname {self.name}
            mount -t sysfs sysfs /sys
            mount -t tmpfs tmpfs /dev/shm
            rm -rf {folder}/tmp
            {private_tmp(folder / "tmp")}
            mount --bind {folder}/passwd /etc/passwd
            mount --bind {folder}/shadow /etc/shadow
            ip link add dead0 type veth peer name dead1
            ip address add 198.51.100.{self.address.split(".")[3]}/24 dev dead0
            ip address add {self.address}/24 dev eth0
            for device in lo dead0 dead1 eth0; do ip link set $device up; done
            ip route add 8.8.8.8/32 via {LAUNCHER}
            {shutil.which("sshd")} -f {folder}/sshd_config -E {folder}/sshd.log
            echo; read
        """
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._machine = machine = subprocess.Popen(
            ["unshare", *spaces, "bash", "-ec", boot], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        machine.stdout.readline()
        sh(f"ip link add {self.name} master bridge0 up type veth peer name eth0 netns {machine.pid}")
        sh(f"ip neighbour flush {self.address}")
        machine.stdin.write(b"\n")
        assert machine.stdout.readline(), f"{self.name} did not boot"

    def cut_power(self):
        """Delete the network link before killing the processes, so that no peer sees a connection close."""
        sh(f"ip link delete {self.name}")
        with self._machine as machine:
            machine.kill()
        self._machine = None

    @property
    def wrapper(self):
        """The prefix that runs a command on this host."""
        [first] = psutil.Process(self._machine.pid).children()
        return ("nsenter", f"--target={first.pid}", "--all", f"--wd={self.home}")

    def processes(self):
        everything = psutil.Process(self._machine.pid).children(recursive=True) if self._machine else []
        return [found for found in everything if _is_rays(found)]

    def actors(self, *kinds):
        """Ray names an actor's process after its class. One may end while it is being looked at."""
        titled = ((found, _title(found)) for found in self.processes())
        return [found for found, title in titled if title.startswith(tuple(f"ray::{kind}" for kind in kinds))]

    def _share_packages(self):
        """Link kvrelay's dependencies into the host's venv, as there is no package index. kvrelay is left out."""
        venv = self.home / ".kvrelay/venv"
        sh(f"{shlex.quote(sys.executable)} -m venv --without-pip {venv}")
        [packages] = venv.glob("lib/*/site-packages")
        for entry in Path(site.getsitepackages()[0]).iterdir():
            if "kvrelay" not in entry.name:
                (packages / entry.name).symlink_to(entry)
        for name, module in (("pip", "pip._internal.cli.main"), ("ray", "ray.scripts.scripts")):
            (venv / "bin" / name).write_text(f"#!{venv}/bin/python\nfrom {module} import main\nexit(main())\n")
            (venv / "bin" / name).chmod(0o755)


def _title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def _is_rays(process):
    """Return whether the process is alive, and is neither the host's shell nor OpenSSH."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE and not process.name().startswith(("bash", "ssh"))
    except psutil.NoSuchProcess:
        return False
