"""Connections to an HTTP remote that are open before they are needed.

Most of a `git ls-remote` or a `git push` goes on starting git's HTTP helper, on TLS and on logging in. So we run that
helper ourselves, as gitremote-helpers(7) describes. It still does all the talking, with the operator's proxy,
certificates and credentials. Whatever does not succeed here is left to the ordinary command, which also says why.
"""

import os
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, Literal

from patchkiln.errors import Fault
from patchkiln.git.process import Git, Watched, as_lines, read_line
from patchkiln.git.refs import RefUpdate

Listing = tuple[str | None, dict[str, str]]  # the branch that HEAD names, and each ref's id
Use = Literal["list", "push"]

LIFETIME = 120.0  # seconds; it bounds how long a credential is used, and leaves an idle repository with no process
LIST_TIMEOUT = 15.0  # short, because a firewall may have dropped the connection without a word
# The packets of gitprotocol-v2(5) that have no content.
FLUSH, DELIMITER, RESPONSE_END = b"0000", b"0001", b"0002"


class Connections:
    """One helper answers listing after listing. Another waits for the next push. Threads may share an instance."""

    def __init__(self, git: Git, url: str) -> None:
        self._git, self._url = git, url
        self._lock = threading.RLock()
        self._helpers: dict[Use, tuple[Watched, threading.Timer]] = {}
        self._capabilities: list[bytes] = []
        self._speaks_version_2 = True

    def list_refs(self, prefixes: tuple[str, ...]) -> Listing | None:
        """The remote's refs as they are now, in one round trip. None if they could not be had."""
        with self._lock:
            if not (self._is_usable and self._speaks_version_2):
                return None
            is_new, listing = "list" not in self._helpers, None
            helper = self._start("list") if is_new else self._helpers["list"][0]
            try:
                with suppress(OSError, EOFError, ValueError), helper.killed_after(LIST_TIMEOUT):
                    if is_new:
                        self._connect(helper)
                    listing = self._list(helper, prefixes)
            finally:
                if listing is None:  # or the rest of this answer would be read as the next one
                    self._end("list", helper)
            return listing

    def prepare_to_push(self) -> None:
        """Start a helper, which connects and logs in while other work goes on."""
        with self._lock, suppress(OSError, Fault):
            if self._is_usable and "push" not in self._helpers:
                self._start("push").send(b"list\n")  # not `list for-push`, whose answer the push would use, however old

    def push(self, updates: Sequence[RefUpdate], timeout: float, *, atomic: bool = False) -> bool | None:
        """Whether the remote says that it made the updates. If not, it still may have. None if it was not asked."""
        with self._lock:
            if "push" not in self._helpers or any(update.new is None for update in updates):
                return None
            helper, timer = self._helpers.pop("push")  # it never forgets a lease, so it serves one push
        timer.cancel()
        request = ["option atomic true"] * atomic
        request += [f"option cas {ref}:{old or '0' * len(new or '')}" for ref, old, new in updates]
        request += [f"push {new}:{ref}" for ref, _, new in updates]
        done = helper.finish(timeout, as_lines([*request, "", ""]))
        answers = os.fsdecode(done.stdout).split("\n")
        return done.returncode == 0 and all(f"ok {update.ref}" in answers for update in updates)

    def close(self) -> None:
        with self._lock:
            for use, (helper, _) in list(self._helpers.items()):
                self._end(use, helper)

    @cached_property
    def _is_usable(self) -> bool:
        """The helper knows nothing of these settings, so the ordinary commands serve whoever has them."""
        if not self._url.startswith(("https://", "http://")):
            return False
        found = self._git.run("config", "--null", "--get-regexp", r"^(url\..*insteadof|push\.pushoption)$").stdout
        settings = (os.fsdecode(entry).partition("\n") for entry in found.split(b"\0")[:-1])
        return not any(key == "push.pushoption" or self._url.startswith(value) for key, _, value in settings)

    def _start(self, use: Use) -> Watched:
        command = f"remote-{self._url.partition(':')[0]}"
        helper = self._git.start_watched(command, self._url, self._url, stderr=subprocess.DEVNULL)
        timer = threading.Timer(LIFETIME, self._end, (use, helper))
        timer.daemon = True
        timer.start()
        self._helpers[use] = helper, timer
        return helper

    def _end(self, use: Use, helper: Watched) -> None:
        with self._lock:
            if use in self._helpers and self._helpers[use][0] is helper:
                self._helpers.pop(use)[1].cancel()
                helper.close()

    def _connect(self, helper: Watched) -> None:
        helper.send(b"stateless-connect git-upload-pack\n")
        if read_line(helper.answers) == b"fallback":
            self._speaks_version_2 = False
            raise ValueError("the server has only the older protocol")
        self._capabilities = [one for one in _packets(helper.answers) if one.startswith(b"object-format=")]

    def _list(self, helper: Watched, prefixes: tuple[str, ...]) -> Listing:
        arguments = [b"symrefs", *(os.fsencode(f"ref-prefix {prefix}") for prefix in ("HEAD", *prefixes))]
        helper.send(_framed([b"command=ls-refs", *self._capabilities]) + DELIMITER + _framed(arguments) + FLUSH)
        head = None
        refs: dict[str, str] = {}
        for packet in _packets(helper.answers):
            oid, name, *attributes = os.fsdecode(packet).split(" ")
            if oid == "ERR":
                raise ValueError("the server reports an error")
            if name == "HEAD":
                head = dict(attribute.split(":", 1) for attribute in attributes).get("symref-target")
                refs |= {head: oid} if head else {}
            elif name.startswith(prefixes):
                refs[name] = oid
        if helper.answers.read(4) != RESPONSE_END:
            raise EOFError
        return head, refs


def _framed(lines: Iterable[bytes]) -> bytes:
    return b"".join(b"%04x%s\n" % (len(line) + 5, line) for line in lines)


def _packets(stream: IO[bytes]) -> Iterator[bytes]:
    """The lines up to the next flush. Raises ValueError or EOFError if they are cut short."""
    while (head := stream.read(4)) != FLUSH:
        size = int(head, 16) - 4
        if size < 0 or len(packet := stream.read(size)) != size:
            raise EOFError
        yield packet.removesuffix(b"\n")
