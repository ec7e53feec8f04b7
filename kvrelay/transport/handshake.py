"""Both ends of a connection show that they know the cluster's secret, without sending it."""

import hmac
import secrets

from kvrelay.errors import LinkError
from kvrelay.transport.stream import TcpStream

HANDSHAKE_S = 15.0
FIELD_BYTES = 32


def new_secret() -> bytes:
    return secrets.token_bytes(FIELD_BYTES)


async def prove(stream: TcpStream, secret: bytes, dialled: bool) -> None:
    """The end that dialled goes first, so a stranger who connects is told nothing. Every field has a fixed size."""
    stream.write(mine := secrets.token_bytes(FIELD_BYTES))
    theirs = bytes(await stream.read(FIELD_BYTES))
    challenges = mine + theirs if dialled else theirs + mine
    dialler, listener = (hmac.digest(secret, side + challenges, "sha256") for side in (b"dialler", b"listener"))
    if dialled:
        stream.write(dialler)
    try:
        proof = await stream.read(FIELD_BYTES)
    except LinkError as error:
        raise LinkError(f"the peer did not accept our proof of the cluster's secret: {error}") from error
    if not hmac.compare_digest(proof, listener if dialled else dialler):
        raise LinkError("the peer does not know the cluster's secret")
    if not dialled:
        stream.write(listener)
