"""Where a repository lives, and how to be let in."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Source:
    # The URL and the helper may hold a password, so neither is in the repr.
    url: str = field(repr=False)
    credential_helper: str | None = field(default=None, repr=False)
    ssh_key: str | None = None
    known_hosts: str | None = None
    ca_file: str | None = None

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
