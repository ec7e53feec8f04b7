"""Prints the nftables rules that close a node's internal ports to every host outside the cluster.

python deploy/firewall.py SETTINGS_FILE HOST...

Workers, UCX, gloo and NCCL all listen on ports that the system picks, so the rules close that whole range. They leave
open the gRPC and HTTP ports, and any port on which another program is already listening.
"""

import contextlib
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from kvrelay.errors import SetupError
from kvrelay.settings import load_settings


def rules(hosts: Iterable[str], open_ports: Iterable[int]) -> str:
    first, last = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    addresses: set[str] = set()
    for host in hosts:
        with contextlib.suppress(socket.gaierror):  # `kvrelay status` names a host that has not joined.
            addresses.update(str(entry[4][0]) for entry in socket.getaddrinfo(host, None))
    chain = [
        "type filter hook input priority filter",
        "iifname lo accept",
        *(f"{'ip6' if ':' in address else 'ip'} saddr {address} accept" for address in sorted(addresses)),
        *(f"tcp dport {port} accept" for port in sorted(set(open_ports))),
        # Only a connection's first packet is refused, so replies to this host's own connections still arrive.
        f"tcp dport {first}-{last} tcp flags & (syn | ack) == syn drop",
    ]
    # The table is declared before it is deleted, so that the deletion also works the first time.
    lines = [
        "table inet kvrelay",
        "delete table inet kvrelay",
        "table inet kvrelay {",
        "chain input {",
        *chain,
        "}",
        "}",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    try:
        # These flags stand for those that node.sh adds, without which the file is not valid.
        settings = load_settings({"api_key": "unused", "ray_address": "auto", "detach": True}, Path(sys.argv[1]))
    except SetupError as error:
        sys.exit(f"kvrelay: {error}")
    listening = [entry.laddr.port for entry in psutil.net_connections("tcp") if entry.status == psutil.CONN_LISTEN]
    print(rules(sys.argv[2:], [settings.grpc_port, settings.http_port, *listening]))
