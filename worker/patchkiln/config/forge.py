"""An entry's `forge` table, and where that forge's API is."""

import re
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, Field, SecretStr, ValidationInfo, field_validator, model_validator

from patchkiln.config.schema import BaseUrl, Secret, Table, beside_the_file

PEM = "-----BEGIN"
_API_PATHS = {"github": "/api/v3", "gitlab": "/api/v4", "gitea": "/api/v1", "forgejo": "/api/v1"}
_SSH_HOSTS = {"ssh.github.com": "github.com", "altssh.gitlab.com": "gitlab.com"}  # these serve ssh on port 443


class Location(NamedTuple):
    api_url: str
    repo: str  # such as "acme/shop"


AppId = Annotated[str, Field(pattern=r"^[\w.]+$"), BeforeValidator(lambda id: str(id) if type(id) is int else id)]


class ForgeSettings(Table):
    kind: Literal["github", "gitlab", "gitea", "forgejo"]
    api_url: BaseUrl | None = None
    token: Secret | None = None
    app_id: AppId | None = None
    private_key: Secret | None = None  # a file's path, or the key itself

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr) -> SecretStr:
        text = token.get_secret_value().strip()  # one that was read from a file ends in a newline
        if not re.fullmatch(r"[!-~]+", text):
            raise ValueError("should be one word of ASCII")
        return SecretStr(text)

    @field_validator("private_key")
    @classmethod
    def _anchor_path(cls, key: SecretStr, info: ValidationInfo) -> SecretStr:
        text = key.get_secret_value()
        return key if PEM in text else SecretStr(str(beside_the_file(text, info)))

    @model_validator(mode="after")
    def _has_one_credential(self) -> Self:
        given = [name for name in ("token", "app_id", "private_key") if getattr(self, name)]
        if self.kind == "github" and given not in (["token"], ["app_id", "private_key"]):
            raise ValueError("should have either token, or app_id and private_key")
        if self.kind != "github" and given != ["token"]:
            raise ValueError("should have a token; app_id and private_key are only for GitHub")
        return self

    def locate(self, url: str) -> Location:
        """Where the API serves the repository that git finds at `url`. Raises ValueError."""
        if "://" not in url and ":" in url.split("/")[0]:  # git's short form for ssh, `host:path`
            url = "ssh://" + url.replace(":", "/", 1)
        try:
            parts = urlsplit(url)
        except ValueError:  # its message may quote a password
            raise ValueError("url is not valid") from None
        if not (parts.hostname or self.api_url):
            raise ValueError("url is a folder, so forge needs an api_url")
        is_http = parts.scheme in ("http", "https")
        host = parts.netloc.rpartition("@")[2] if is_http else _SSH_HOSTS.get(parts.hostname or "", parts.hostname)
        path = "/" + unquote(parts.path).strip("/").removesuffix(".git")
        if path.count("/") < 2:
            raise ValueError("url should end in the repository's owner and name, for forge to use")

        # A forge may be served below a prefix. GitLab's groups nest, so only api_url can tell its prefix from a group.
        if self.kind == "gitlab" and parts.hostname:
            prefix = urlsplit(self.api_url or "").path.removesuffix(_API_PATHS["gitlab"])
            prefix, repo = "", path.removeprefix(f"{prefix}/").lstrip("/")
        else:
            prefix, owner, name = path.rsplit("/", 2)
            repo = f"{owner}/{name}"

        if self.api_url:
            return Location(self.api_url, repo)
        if self.kind == "github" and (cloud := re.fullmatch(r"(?:www\.)?(github\.com|.+\.ghe\.com)", host or "", re.I)):
            return Location(f"https://api.{cloud[1].lower()}", repo)
        site = f"{parts.scheme}://{host}{prefix}" if is_http else f"https://{host}"
        return Location(site + _API_PATHS[self.kind], repo)
