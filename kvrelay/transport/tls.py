"""Mutual TLS for connections between a cluster's processes.

Every process derives the same key and self-signed certificate from the cluster's secret, and trusts only that
certificate. So there are no files to distribute, and each start of the service has a new key.
"""

import functools
import hmac
import ssl
import tempfile
from datetime import UTC, datetime

from kvrelay.transport.interfaces import is_loopback


def context_for(host: str, secret: bytes, server: bool) -> ssl.SSLContext | None:
    """Return the context for either end of a connection to a listener on `host`. Loopback needs none."""
    return None if is_loopback(host) else _context(secret, server)


@functools.cache
def _context(secret: bytes, server: bool) -> ssl.SSLContext:
    certificate, key = _credentials(secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The certificate identifies the cluster, not a host.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    with tempfile.NamedTemporaryFile() as file:  # The ssl module reads keys only from files. This one has mode 600.
        file.write(certificate + key)
        file.flush()
        context.load_cert_chain(file.name)
    return context


def _credentials(secret: bytes) -> tuple[bytes, bytes]:
    """Return a PEM certificate and its key. Ed25519 signatures are deterministic, so all processes get equal bytes."""
    # A server that stays on loopback, such as the GPU check, runs without this library.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, b"tls key", "sha256"))
    name = x509.Name.from_rfc4514_string("CN=kvrelay cluster")
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(2000, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 1, 1, tzinfo=UTC),
    ).sign(key, None)
    return certificate.public_bytes(Encoding.PEM), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
