"""SSH signatures for commits, in the format of OpenSSH's PROTOCOL.sshsig.

A signature is part of a commit's id, and every attempt at a job must make the same id. So only keys whose signatures
have no random part are taken. We sign in this process: `ssh-keygen` would be started for every candidate, and it
refuses a key with CRLFs, with no last newline, or with the permissions that a mounted secret often has.
"""

import base64
import hashlib
import struct
import textwrap
from functools import lru_cache
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa

from patchkiln.errors import Fault

MAX_KEY_BYTES = 64 << 10
_MAGIC, _VERSION = b"SSHSIG", struct.pack(">I", 1)
_SCOPE = (b"git", b"", b"sha512")  # the namespace, a reserved field, and the hash of what is signed
_ADVICE = "Make one with `ssh-keygen -t ed25519 -N '' -f FILE`."


class SigningKey:
    def __init__(self, key: ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey) -> None:
        self._key = key
        line = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        self._public = base64.b64decode(line.split()[1])

    @property
    def fingerprint(self) -> str:
        """As `ssh-keygen -l` and the forges show it."""
        return "SHA256:" + base64.b64encode(hashlib.sha256(self._public).digest()).decode().rstrip("=")

    def sign(self, data: bytes) -> str:
        """What `ssh-keygen -Y sign -n git` prints."""
        signed = _MAGIC + _strings(*_SCOPE, hashlib.sha512(data).digest())
        if isinstance(self._key, rsa.RSAPrivateKey):
            signature = _strings(b"rsa-sha2-512", self._key.sign(signed, padding.PKCS1v15(), hashes.SHA512()))
        else:
            signature = _strings(b"ssh-ed25519", self._key.sign(signed))
        text = base64.b64encode(_MAGIC + _VERSION + _strings(self._public, *_SCOPE, signature)).decode()
        return "\n".join(["-----BEGIN SSH SIGNATURE-----", *textwrap.wrap(text, 70), "-----END SSH SIGNATURE-----\n"])


def load_signing_key(path: str) -> SigningKey:
    """The file is read each time, so a key can be replaced while a worker runs. Raises a lasting Fault."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # opening a pipe could block for ever
            raise ValueError("is not a file.")
        with Path(path).open("rb") as file:
            return _parse(file.read(MAX_KEY_BYTES))
    except OSError as error:
        raise Fault(f"The signing_key {path} cannot be read: {error.strerror}.", lasting=True) from None
    except ValueError as error:
        raise Fault(f"The signing_key {path} {error}", lasting=True) from None


@lru_cache(maxsize=64)
def _parse(data: bytes) -> SigningKey:
    """Raises ValueError, whose message quotes nothing of the key."""
    data = data.removeprefix(b"\xef\xbb\xbf").strip()
    if data.startswith((b"ssh-", b"ecdsa-", b"sk-")):
        raise ValueError("is a public key. Name the private one, which has no .pub at the end.")
    if b"BEGIN PGP" in data:
        raise ValueError(f"is an OpenPGP key, and Patchkiln signs with SSH keys. {_ADVICE}")
    is_openssh = b"BEGIN OPENSSH" in data
    try:
        key = (serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key)(data, None)
    except TypeError:
        raise ValueError("has a passphrase, which a worker cannot type. Remove it with `ssh-keygen -p`.") from None
    except UnsupportedAlgorithm:
        raise ValueError(f"is of a kind that cannot be used, such as one for a hardware token. {_ADVICE}") from None
    except ValueError:
        raise ValueError(f"is not an SSH private key, or is damaged. {_ADVICE}") from None
    if not isinstance(key, ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey):
        raise ValueError(
            "is neither Ed25519 nor RSA. ECDSA and DSA signatures differ each time, so a commit that was made again "
            f"would not have the id that was checked. {_ADVICE}"
        )
    return SigningKey(key)


def _strings(*values: bytes) -> bytes:
    return b"".join(struct.pack(">I", len(value)) + value for value in values)
