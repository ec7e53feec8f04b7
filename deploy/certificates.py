"""Makes a cluster's certificate authority, and the certificate with which a node runs Ray and takes requests.

python deploy/certificates.py authority FOLDER
python deploy/certificates.py node AUTHORITY_FOLDER FOLDER [NAME...]
"""

import argparse
import ipaddress
import os
import shutil
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

AUTHORITY_NAME = x509.Name.from_rfc4514_string("CN=kvrelay authority")
AUTHORITY_DAYS = 3650
NODE_DAYS = 820
"""Apple's systems refuse a server's certificate that is valid for more than 825 days."""


def make_authority(folder: Path) -> None:
    """Write ca.pem and ca.key. An authority that is already there is kept, because clients trust it."""
    if (folder / "ca.pem").exists():
        return
    key = ec.generate_private_key(ec.SECP256R1())
    usage = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(AUTHORITY_NAME, AUTHORITY_NAME, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    _write(folder, "ca", certificate, key)


def certify_node(authority: Path, folder: Path, names: list[str]) -> None:
    """Write node.pem and node.key, for these names and all of this node's addresses, and a copy of ca.pem."""
    issuer = x509.load_pem_x509_certificate((authority / "ca.pem").read_bytes())
    issuer_key = serialization.load_pem_private_key((authority / "ca.key").read_bytes(), None)
    addresses = [
        entry.address.partition("%")[0]
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    everything = dict.fromkeys(filter(None, [*names, "localhost", socket.gethostname(), *addresses]))
    key = ec.generate_private_key(ec.SECP256R1())
    # Ray's processes present the same certificate as servers and as clients.
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = (
        _builder(x509.Name.from_rfc4514_string("CN=kvrelay node"), issuer.subject, key, NODE_DAYS)
        .add_extension(x509.SubjectAlternativeName(map(_alternative_name, everything)), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), critical=False)
        .add_extension(purposes, critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    _write(folder, "node", certificate, key)
    shutil.copyfile(authority / "ca.pem", folder / "ca.pem")


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=1)  # The hosts' clocks may differ.
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=start + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _alternative_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _write(folder: Path, stem: str, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> None:
    pem = serialization.Encoding.PEM
    folder.mkdir(parents=True, exist_ok=True)
    key_text = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{stem}.key").write_bytes(key_text)
    (folder / f"{stem}.pem").write_bytes(certificate.public_bytes(pem))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("authority").add_argument("folder", type=Path)
    node = commands.add_parser("node")
    node.add_argument("authority", type=Path)
    node.add_argument("folder", type=Path)
    node.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    os.umask(0o077)
    if arguments.command == "authority":
        make_authority(arguments.folder)
    else:
        certify_node(arguments.authority, arguments.folder, arguments.names)
