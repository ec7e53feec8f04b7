"""This machine's network interfaces, and which addresses traffic may cross unencrypted."""

import ipaddress

import psutil


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def public_address(*hosts: str) -> str | None:
    """Return an address that rules out unencrypted traffic between these hosts, if there is one.

    Traffic within one host never reaches the network, whatever that host's address is.
    """
    if len(set(hosts)) == 1:
        return None
    return next((host for host in hosts if ipaddress.ip_address(host).is_global), None)


def interface_rate(host: str) -> float | None:
    """Return the bytes a second of the interface that has this address. A virtual one often reports none."""
    stats = psutil.net_if_stats().get(interface_of(host) or "")
    return stats.speed * 1e6 / 8 if stats and stats.speed else None


def interface_of(host: str) -> str | None:
    """Return the name of the network interface that has this address."""
    loopback = is_loopback(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == ("127.0.0.1" if loopback else host) for entry in entries):
            return name
    return None
