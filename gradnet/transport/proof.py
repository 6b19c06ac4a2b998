"""How a client that has only a token recognises the coordinator's certificate.

This is the discovery step of kubeadm's bootstrap tokens. The coordinator publishes a MAC of its
certificate's fingerprint under each of its tokens. The client fetches those without sending any
secret, checks one against the certificate that it was shown, and from then on pins that
certificate. A man in the middle can pass the MACs on, but they fit no other certificate.

Anyone can fetch a MAC and try guesses at the token against it, so the key comes from scrypt, salted
with the fingerprint.
"""

import hmac
from functools import lru_cache, partial

from gradnet.transport.loop import in_thread

ROUTE = "/v1/proof"
_PURPOSE = b"gradnet certificate proof 1 "


async def proof_of(fingerprint: str, token: str) -> str:
    return await in_thread(partial(_proof_of, fingerprint, token))


@lru_cache(maxsize=16)
def _proof_of(fingerprint: str, token: str) -> str:
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt  # Loopback runs never need it.

    message = _PURPOSE + fingerprint.encode()
    key = Scrypt(salt=message, length=32, n=2**15, r=8, p=1).derive(token.encode())
    return hmac.digest(key, message, "sha256").hex()
