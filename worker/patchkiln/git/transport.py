"""Where a repository lives, and the git commands that talk to a remote.

Credentials travel in the environment alone, and never come back in an error.
"""

import hashlib
import io
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from subprocess import CompletedProcess
from urllib.parse import unquote, urlsplit

from patchkiln.errors import BadRequest
from patchkiln.git import protocol
from patchkiln.git.connections import Connections
from patchkiln.git.process import Git, GitTimedOut

STALL = 60  # seconds of silence that end a transfer
SSH_IDLE = 60  # seconds for which an unused ssh connection stays open
# How ssh says that the disk cannot hold a socket. It has sent no command by then.
NO_SOCKET = re.compile(rb"unix_listener|muxserver_listen|cannot bind to path|link mux listener")
# Git shows a credential helper's text on a command line, so the real text is passed in a variable. The shell's
# error messages could quote that text, so they are dropped.
HELPER = '!eval 2>/dev/null "$PATCHKILN_HELPER"'
FROM_URL = 'answer() { printf "username=%s\\npassword=%s\\n" "$PATCHKILN_USER" "$PATCHKILN_PASSWORD"; }; answer'


@dataclass(frozen=True)
class TokenLogin:
    """A forge's token as git's password. A GitHub App's is short-lived, so it is asked for at each command."""

    user: str
    token: Callable[[], str] = field(compare=False)
    drop_token: Callable[[], bool] = field(compare=False)  # whether the next `token` will be another
    settings: object = field(repr=False)  # two logins are equal if they come from equal settings


@dataclass(frozen=True)
class Source:
    """A repository's address, and what is needed to log in there."""

    # The URL and the helper may hold a password, so neither is in the repr.
    url: str = field(repr=False)
    credential_helper: str | None = field(default=None, repr=False)
    ssh_key: str | None = None
    known_hosts: str | None = None
    ca_file: str | None = None
    login: TokenLogin | None = None  # used over HTTP, if there is no other credential

    @property
    def path(self) -> Path | None:
        """The folder of a local repository, or None for a remote."""
        if self.url.startswith("file://"):
            return Path(unquote(urlsplit(self.url).path))
        # Git's own rule: a colon before any slash makes it a URL or `host:path`.
        return None if re.match(r"[^/]+:", self.url) else Path(self.url)

    @property
    def public_url(self) -> str:
        """The URL without its credentials. An ssh user name is an address, not a secret, and stays."""
        if self.url.startswith("ssh://"):
            return re.sub(r"^(ssh://[^/:@]*):[^/]*@", r"\1@", self.url)
        return re.sub(r"^(\w+://)[^/]*@", r"\1", self.url)


class GitTransport:
    """Runs git with the credentials and network settings for one remote."""

    def __init__(self, source: Source, git_dir: Path) -> None:
        settings = {"http.lowSpeedLimit": "1", "http.lowSpeedTime": str(STALL), "fetch.unpackLimit": "100"}
        settings["push.gpgSign"] = "false"
        env = {"GIT_ALLOW_PROTOCOL": "https:http:ssh:git", "GIT_SSH_COMMAND": _ssh(source), "GIT_SSH_VARIANT": "ssh"}
        env |= {"GIT_ASKPASS": "", "SSH_ASKPASS": ""}
        if source.ca_file:
            env["GIT_SSL_CAINFO"] = _absolute(source.ca_file)

        self._secrets: list[str] = []
        self._login: TokenLogin | None = None
        if source.url.startswith(("https://", "http://")):
            try:
                url = urlsplit(source.url)
                _ = url.port
            except ValueError:
                raise BadRequest("the repository's URL is not valid; percent-encode any password in it") from None
            if secret := url.password or url.username:  # a token may stand alone
                self._secrets = [secret, unquote(secret)]
            if not (url.password or source.credential_helper):
                self._login = source.login
            user = unquote(url.username or "") or (self._login.user if self._login else "")
            if user:
                settings["credential.username"] = user
            if url.password or source.credential_helper or self._login:
                settings["credential.helper"] = ""  # or the user's own helpers would be told the password
            if secret or source.credential_helper or self._login:
                # The helper is for this host alone, so a redirect to another host gets no credentials.
                settings[f"credential.{url.scheme}://{url.netloc.rpartition('@')[2]}.helper"] = HELPER
                helper = None if url.password else source.credential_helper
                env["PATCHKILN_HELPER"] = _helper_command(helper) if helper else FROM_URL
                env["PATCHKILN_USER"] = user
                env["PATCHKILN_PASSWORD"] = unquote(url.password or "")
        # The operator's own configuration may hold the proxy, the CA or the helper that this remote needs.
        self._git = Git(git_dir, settings=settings, env=env, user_config=True, fresh_env=self._token_env)
        self.connections = Connections(self._git, source.public_url, env.get("GIT_SSL_CAINFO"))
        self._lists_over_ssh = True
        self._sharing: Git | None = None
        if not source.url.startswith(("https://", "http://")):
            # A socket's path must be short, so it is relative to the private folder that holds the mirrors.
            env |= {"GIT_SSH_COMMAND": _ssh(source, shared=True)}
            self._sharing = Git(git_dir, settings=settings, env=env, user_config=True, cwd=git_dir.parent)

    def run(self, *args: str, timeout: float) -> CompletedProcess[bytes]:
        done = (self._sharing or self._git).run_with_watchdog(*args, timeout=timeout)
        if self._sharing and done.returncode and NO_SOCKET.search(done.stderr):
            self._sharing = None
            return self.run(*args, timeout=timeout)
        if self._login and b"Authentication failed" in done.stderr and self._login.drop_token():
            done = self._git.run_with_watchdog(*args, timeout=timeout)
        for secret in self._secrets:
            done.stderr = done.stderr.replace(os.fsencode(secret), b"***")
        return done

    def list_over_ssh(self, prefixes: Sequence[str], hash_name: str, timeout: float) -> protocol.Listing | None:
        """The refs that begin so. None if the remote is not of this kind, or they could not be had."""
        if not (self._lists_over_ssh and self._upload_pack):
            return None
        session = (self._sharing or self._git).start_watched("-c", self._upload_pack, program="sh")
        try:
            # A session keeps the refs that it has read, so it serves one listing.
            done = session.finish(timeout, protocol.listing_request(prefixes, hash_name) + protocol.FLUSH)
        except GitTimedOut:
            raise GitTimedOut(f"ssh did not list the refs within {timeout:g} s") from None
        answer = io.BytesIO(done.stdout)
        with suppress(ValueError, EOFError):
            self._lists_over_ssh = "version 2" in list(protocol.read_packets(answer))
            return protocol.read_listing(answer) if self._lists_over_ssh else None
        return None

    @cached_property
    def _upload_pack(self) -> str | None:
        """The shell command with which git would start a fetch over ssh."""
        if (url := self.connections.fetch_url).startswith(("https://", "http://")):
            return None
        described = os.fsdecode(self._git.run("fetch-pack", "--diag-url", url).stdout)
        parts = dict(re.findall(r"^Diag: (\w+)=(.*)$", described, re.M))
        if parts.get("protocol") != "ssh":
            return None
        port = [] if parts["port"] == "NONE" else ["-p", parts["port"]]
        command = "git-upload-pack '{}'".format(parts["path"].replace("'", r"'\''"))  # git-shell insists on the quotes
        arguments = shlex.join(["-oSendEnv=GIT_PROTOCOL", *port, "--", parts["userandhost"], command])
        return f'GIT_PROTOCOL=version=2 sh -c "$GIT_SSH_COMMAND"\' "$@"\' ssh {arguments}'

    def _token_env(self) -> dict[str, str]:
        if self._login is None:
            return {}
        token = self._login.token()
        if token not in self._secrets:
            self._secrets = [*self._secrets[-3:], token]
        return {"PATCHKILN_PASSWORD": token}


def _helper_command(helper: str) -> str:
    """The three forms of gitcredentials(7)."""
    if helper.startswith("!"):
        return helper[1:]
    return helper if helper.startswith("/") else f"git credential-{helper}"


def _ssh(source: Source, shared: bool = False) -> str:
    """With `shared`, commands that log in to one place in one way use one connection."""
    options = ["BatchMode=yes", "ConnectTimeout=20", f"ServerAliveInterval={STALL // 3}", "ServerAliveCountMax=3"]
    if source.ssh_key:
        options += [f'IdentityFile="{_absolute(source.ssh_key)}"', "IdentitiesOnly=yes"]
    if source.known_hosts:
        options += [f'UserKnownHostsFile="{_absolute(source.known_hosts)}"', "StrictHostKeyChecking=yes"]
    if shared:
        name = hashlib.sha256(os.fsencode(f"{source.public_url} {options}")).hexdigest()[:24]
        options += ["ControlMaster=auto", f"ControlPath=./{name}.ssh", f"ControlPersist={SSH_IDLE}"]
    return shlex.join(["ssh", *(f"-o{option}" for option in options)])


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
