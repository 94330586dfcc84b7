"""Keeping registry credentials out of logs and out of the layers that later steps see."""

import base64
import gzip
import io
import math
import os
import re
import stat
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import quote, unquote

from pydantic import SecretStr

from patchkiln.errors import Fault
from patchkiln.tree import LINK, File
from patchkiln.workspace.tracked import files_below
from patchkiln_sandbox.api import Sandbox
from patchkiln_sandbox.archive import archive

MASK = "***"
MIN_SECRET = 6  # characters; anything shorter may be in a file by chance
_URL_LOGIN = re.compile(r"://([^/@\s]+)@")
# A user name is often an ordinary word, and blanking that in every package would break them. But some registries take
# a token in its place, so only a short name or an email address is spared.
_HOLDS_USER_NAME = re.compile(r"^(?!.*PASSW).*USER_?(NAME)?$", re.IGNORECASE)
_USER_NAME = re.compile(r"[\w.+$-]{0,19}|[\w.+-]+@[\w-]+\.[\w.-]+")
_FILES_AT_ONCE, _SMALL_FILE = 256, 256 << 10


class Credentials:
    def __init__(self, secrets: Mapping[str, SecretStr]) -> None:
        self.env = {name: secret.get_secret_value() for name, secret in secrets.items()}
        spellings = {
            spelling
            for name, value in self.env.items()
            if not (_HOLDS_USER_NAME.search(name) and _USER_NAME.fullmatch(value))
            for spelling in _spellings(value)
        }
        self._spellings = sorted(filter(None, spellings), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._spellings)) or "(?!)")

    def found_in(self, data: bytes) -> list[bytes]:
        return [secret for secret in map(os.fsencode, self._spellings) if secret in data]

    def mask(self, log: str) -> str:
        """Mask a whole log. The cut in a long one may have left half a secret at the end or start of a line."""
        log = self._pattern.sub(MASK, log)
        for secret in self._spellings:
            for size in range(len(secret) - 1, MIN_SECRET - 1, -1):
                log = log.replace(f"{secret[:size]}\n", f"{MASK}\n").replace(f"\n{secret[-size:]}", f"\n{MASK}")
        return log

    def mask_so_far(self, text: str) -> tuple[str, str]:
        """Split live output into what is safe to show, masked, and an end that may be the start of a secret."""
        starts = range(max(0, len(text) - len(self._spellings[0]) + 1), len(text)) if self._spellings else ()
        cut = next((at for at in starts if any(s.startswith(text[at:]) for s in self._spellings)), len(text))
        cut = next((found.start() for found in self._pattern.finditer(text) if found.start() < cut < found.end()), cut)
        return self._pattern.sub(MASK, text[:cut]), text[cut:]

    def scrub(self, sandbox: Sandbox, spare: set[str], largest: int) -> None:
        """Blank the secrets in what the sandbox wrote. Lengths stay, so that binary files still load."""
        if not self._spellings:
            return
        paths = sorted(set(files_below(sandbox, sandbox.changed())) - spare)
        if any(len(secret) >= MIN_SECRET for path in paths for secret in self.found_in(os.fsencode(path))):
            raise Fault("setup put one of the setup_secrets in a file's name, so its work is not kept", lasting=True)
        for start in range(0, len(paths), _FILES_AT_ONCE):
            blanked = {}
            for path, (mode, data) in sandbox.read(paths[start : start + _FILES_AT_ONCE], _SMALL_FILE).items():
                if len(data) > _SMALL_FILE:
                    _, data = sandbox.read([path], largest)[path]
                for secret in self.found_in(data):
                    if len(secret) < MIN_SECRET:
                        problem = (
                            f"{self.mask(path)} holds one of the setup_secrets, which is too short to blank safely"
                        )
                        raise Fault(f"{problem}: use one of at least {MIN_SECRET} characters", lasting=True)
                    data = data.replace(secret, b"x" * len(secret))
                    blanked[path] = File(LINK if stat.S_ISLNK(mode) else mode, data)
                if self._found_compressed(data, largest):
                    problem = f"{self.mask(path)} holds one of the setup_secrets in compressed form"
                    raise Fault(f"{problem}, where it cannot be blanked: delete it at the end of `setup`", lasting=True)
            if blanked:
                sandbox.write(archive(blanked), delete=blanked)

    def _found_compressed(self, data: bytes, limit: int) -> bool:
        """Whether a gzip or zip file holds a secret, within the first `limit` bytes that it unpacks to."""
        end = b""  # of the last piece, since a secret may span two
        for piece in islice(_unpacked(data), limit // _SMALL_FILE + 1):
            if any(len(secret) >= MIN_SECRET for secret in self.found_in(end + piece)):
                return True
            end = piece[-4 * len(self._spellings[0]) :]
        return False


def _unpacked(data: bytes) -> Iterator[bytes]:
    """A gzip or zip file's content, in pieces of about _SMALL_FILE bytes, up to any damage. Of other data, nothing."""
    piece = b""
    with suppress(Exception):  # these libraries raise many kinds of error for a damaged or encrypted file
        if data.startswith(b"\x1f\x8b"):
            members: Iterable[Any] = [gzip.GzipFile(fileobj=io.BytesIO(data))]
        elif data.startswith(b"PK\x03\x04"):
            packed = zipfile.ZipFile(io.BytesIO(data))
            members = map(packed.open, packed.infolist())
        else:
            return
        for member in members:
            while more := member.read(_SMALL_FILE):
                piece += more
                if len(piece) >= _SMALL_FILE:
                    yield piece
                    piece = b""
    yield piece


def _spellings(value: str) -> Iterator[str]:
    """The forms in which package managers print and store a secret. Of a URL with a login, only that is secret."""
    logins = _URL_LOGIN.findall(value)
    for secret in [part for login in logins for part in _secret_parts(login)] or [value]:
        yield from (secret, unquote(secret), quote(secret, safe=""))
        yield from _inside_base64(os.fsencode(unquote(secret) if logins else secret))
    for secret in map(unquote, logins) if logins else [value]:
        yield base64.b64encode(os.fsencode(secret)).decode()


def _secret_parts(login: str) -> list[str]:
    user, _, password = login.partition(":")
    return [password] if password and _USER_NAME.fullmatch(unquote(user)) else [user, password]


def _inside_base64(secret: bytes) -> Iterator[str]:
    """The characters that the secret alone decides in the base64 of a longer text, such as `user:password`."""
    if len(secret) >= MIN_SECRET:
        for before in range(3):  # base64 takes three bytes at a time, and gives a character for each six bits
            encoded = base64.b64encode(bytes(before) + secret).decode()
            yield encoded[math.ceil(before * 8 / 6) : (before + len(secret)) * 8 // 6]
