"""A push over HTTP that does not first download the names of all refs, as `git push` does.

It is one POST, which we send without git's HTTP helper. So it is used only where the operator has told that helper
nothing that we would miss, and only after git itself has pushed there.
"""

import base64
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from patchkiln.git import protocol
from patchkiln.git.process import Git, as_lines
from patchkiln.git.refs import RefUpdate
from patchkiln.git.waits import waiting_for_remote

CONNECT_TIMEOUT, STALL = 10.0, 60.0  # seconds
# Git's settings that we follow, or that do not change where a request goes. We verify the server whatever they say.
KNOWN_SETTINGS = {"sslcainfo", "sslcapath", "sslverify", "lowspeedlimit", "lowspeedtime", "postbuffer", "version"}
HEADERS = {
    "Content-Type": "application/x-git-receive-pack-request",
    "Accept": "application/x-git-receive-pack-result",
    "User-Agent": "git/2 (patchkiln)",  # some servers serve git only to an agent whose name starts so
}


class DirectPush:
    def __init__(self, git: Git, url: str, ca_file: str | None) -> None:
        self._git, self._url, self._parts, self._ca_file = git, url, urlsplit(url), ca_file

    @cached_property
    def is_usable(self) -> bool:
        proxies = f"{self._parts.scheme}_proxy", "all_proxy"
        has_proxy = any(value for name, value in os.environ.items() if name.lower() in proxies)
        return not has_proxy and self._settings.keys() <= KNOWN_SETTINGS

    def push(self, updates: Sequence[RefUpdate], *, atomic: bool) -> bool:
        """Whether the remote says that it made the updates. If not, it still may have, and git will say why."""
        # `ID^!` leaves out the commit's parent, which is on the server.
        commits = as_lines(f"{update.new}^!" for update in updates)
        pack = self._git("pack-objects", "--quiet", "--revs", "--thin", "--stdout", input=commits)
        request, headers = protocol.push_request(updates, pack, atomic=atomic), HEADERS | self._authorization()
        with (
            suppress(OSError, HTTPException, ValueError, EOFError),
            closing(self._connection()) as connection,
            waiting_for_remote(lambda: _hang_up(connection)) as interrupt,
        ):
            connection.connect()
            interrupt.check()
            connection.sock.settimeout(STALL)
            connection.request("POST", f"{self._parts.path.rstrip('/')}/git-receive-pack", request, headers)
            response = connection.getresponse()
            return response.status == 200 and protocol.was_accepted(response.read(), updates)
        return False

    @cached_property
    def _settings(self) -> dict[str, str]:
        found = os.fsdecode(self._git.run("config", "--null", "--get-regexp", r"^http\.").stdout)
        return dict(entry.removeprefix("http.").partition("\n")[::2] for entry in found.split("\0")[:-1])

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        file, folder = self._ca_file or self._settings.get("sslcainfo"), self._settings.get("sslcapath")
        return ssl.create_default_context(cafile=file, capath=folder)

    def _connection(self) -> HTTPConnection:
        if self._parts.scheme == "https":
            return HTTPSConnection(self._parts.netloc, timeout=CONNECT_TIMEOUT, context=self._trust)
        return HTTPConnection(self._parts.netloc, timeout=CONNECT_TIMEOUT)

    def _authorization(self) -> dict[str, str]:
        """What git would log in with, if anything."""
        asking = self._git.start_watched("credential", "fill")
        answer = asking.finish(STALL, as_lines([f"url={self._url}", ""])).stdout
        found = dict(line.partition(b"=")[::2] for line in answer.split(b"\n"))
        if b"password" not in found:
            return {}
        return {"Authorization": "Basic " + base64.b64encode(found[b"username"] + b":" + found[b"password"]).decode()}


def _hang_up(connection: HTTPConnection) -> None:
    if open_socket := connection.sock:
        with suppress(OSError):
            socket.socket.shutdown(open_socket, socket.SHUT_RDWR)  # below TLS, which another thread is using
