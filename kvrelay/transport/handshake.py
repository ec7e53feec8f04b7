"""Both ends of a connection authenticate by HMAC that they know the cluster's secret, without sending it."""

import hmac
import secrets

from kvrelay.errors import LinkError
from kvrelay.transport.stream import TcpStream

HANDSHAKE_S = 15.0
FIELD_BYTES = 32


def new_secret() -> bytes:
    return secrets.token_bytes(FIELD_BYTES)


async def authenticate(stream: TcpStream, secret: bytes, is_client: bool) -> None:
    """Exchange fixed-size challenges and proofs. The client proves itself first, so a stranger gets no proof."""
    mine = secrets.token_bytes(FIELD_BYTES)
    stream.write(mine)
    theirs = bytes(await stream.read(FIELD_BYTES))
    challenges = mine + theirs if is_client else theirs + mine
    client_proof = hmac.digest(secret, b"dialler" + challenges, "sha256")
    server_proof = hmac.digest(secret, b"listener" + challenges, "sha256")
    if is_client:
        stream.write(client_proof)
    try:
        proof = await stream.read(FIELD_BYTES)
    except LinkError as error:
        raise LinkError(f"the peer did not accept our proof of the cluster's secret: {error}") from error
    if not hmac.compare_digest(proof, server_proof if is_client else client_proof):
        raise LinkError("the peer does not know the cluster's secret")
    if not is_client:
        stream.write(server_proof)
