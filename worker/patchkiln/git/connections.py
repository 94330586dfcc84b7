"""Connections to an HTTP remote that are open before they are needed.

Most of a `git ls-remote` or a `git push` goes on starting git's HTTP helper, on TLS and on logging in. So we run that
helper ourselves, as gitremote-helpers(7) describes. It still does all the talking, with the operator's proxy,
certificates and credentials. Whatever does not succeed here is left to the ordinary command, which also says why.
"""

import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal

from patchkiln.errors import Fault
from patchkiln.git import protocol
from patchkiln.git.direct_push import DirectPush
from patchkiln.git.process import Git, Watched, as_lines, read_line
from patchkiln.git.protocol import Listing
from patchkiln.git.refs import RefUpdate

Use = Literal["list", "push"]

HTTP = ("https://", "http://")
LIFETIME = 120.0  # seconds; it bounds how long a credential is used, and leaves an idle repository with no process
LIST_TIMEOUT = 15.0  # short, because a firewall may have dropped the connection without a word
MANY_REFS = 32 << 10  # bytes of their ids and names, from which on a push does without that list


class Connections:
    """One helper answers listing after listing. Another waits for the next push. Threads may share an instance."""

    def __init__(self, git: Git, url: str, ca_file: str | None) -> None:
        self._git, self._url = git, url
        self._direct = DirectPush(git, url, ca_file)
        self._lock = threading.RLock()
        self._helpers: dict[Use, tuple[Watched, threading.Timer]] = {}
        self._hash_name = "sha1"
        self._speaks_version_2 = True
        self._pushes_directly = False

    @cached_property
    def fetch_url(self) -> str:
        """The address after git's `insteadOf` settings."""
        return os.fsdecode(self._git("ls-remote", "--get-url", "--", self._url)).removesuffix("\n")

    def list_refs(self, prefixes: Sequence[str]) -> Listing | None:
        """The refs that begin so, as they are now, in one round trip. None if they could not be had."""
        with self._lock:
            if not (self.fetch_url.startswith(HTTP) and self._speaks_version_2):
                return None
            is_new, listing = "list" not in self._helpers, None
            helper = self._start("list", self.fetch_url) if is_new else self._helpers["list"][0]
            try:
                with suppress(OSError, EOFError, ValueError), helper.killed_after(LIST_TIMEOUT):
                    if is_new:
                        self._connect(helper)
                    listing = self._list(helper, prefixes)
            finally:
                if listing is None:  # or the rest of this answer would be read as the next one
                    self._end("list", helper)
            return listing if listing or is_new else self.list_refs(prefixes)

    def prepare_to_push(self) -> None:
        """Start a helper, which connects and logs in while other work goes on."""
        with self._lock, suppress(OSError, Fault):
            if self._can_push and "push" not in self._helpers and not self._pushes_directly:
                # Not `list for-push`, whose answer the push would use, however old.
                self._start("push", self._url).send(b"list\n")

    def push(self, updates: Sequence[RefUpdate], timeout: float, *, atomic: bool = False) -> bool | None:
        """Whether the remote says that it made the updates. If not, it still may have. None if it was not asked."""
        if not (self._can_push and all(update.new for update in updates)):
            return None
        if self._pushes_directly:
            return self._direct.push(updates, atomic=atomic)
        with self._lock:
            if "push" not in self._helpers:  # the checks took longer than its lifetime
                self._start("push", self._url)
            helper, timer = self._helpers.pop("push")  # it never forgets a lease, so it serves one push
        timer.cancel()
        request = ["option atomic true"] * atomic
        request += [f"option cas {ref}:{old or '0' * len(new or '')}" for ref, old, new in updates]
        request += ["list for-push", *(f"push {new}:{ref}" for ref, _, new in updates)]
        done = helper.finish(timeout, as_lines([*request, "", ""]))
        answers = os.fsdecode(done.stdout).split("\n")
        worked = done.returncode == 0 and all(f"ok {update.ref}" in answers for update in updates)
        # Only that list says whether the server can push atomically, so git must have done it once.
        self._pushes_directly = worked and atomic and len(done.stdout) > MANY_REFS and self._direct.is_usable
        return worked

    def use_git_again(self) -> None:
        """Call when git has made a push that failed here."""
        self._pushes_directly = False

    def close(self) -> None:
        with self._lock:
            for use, (helper, _) in list(self._helpers.items()):
                self._end(use, helper)

    @cached_property
    def _can_push(self) -> bool:
        """The helper knows nothing of these settings, so the ordinary command serves whoever has them."""
        if not self._url.startswith(HTTP):
            return False
        found = self._git.run("config", "--null", "--get-regexp", r"^(url\..*insteadof|push\.pushoption)$").stdout
        settings = (os.fsdecode(entry).partition("\n") for entry in found.split(b"\0")[:-1])
        return not any(key == "push.pushoption" or self._url.startswith(value) for key, _, value in settings)

    def _start(self, use: Use, url: str) -> Watched:
        helper = self._git.start_watched(f"remote-{url.partition(':')[0]}", url, url, stderr=subprocess.DEVNULL)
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
        self._hash_name = "sha256" if "object-format=sha256" in list(protocol.read_packets(helper.answers)) else "sha1"

    def _list(self, helper: Watched, prefixes: Sequence[str]) -> Listing:
        helper.send(protocol.listing_request(prefixes, self._hash_name))
        listing = protocol.read_listing(helper.answers)
        if helper.answers.read(4) != protocol.RESPONSE_END:
            raise EOFError
        return listing
