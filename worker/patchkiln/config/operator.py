"""The operator's file: which repositories are served, with what credentials, and on what terms."""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ByteSize, Field, SecretStr, ValidationInfo, field_validator

from patchkiln.config.merging import OperatorRules, merge
from patchkiln.config.names import branch_allowed, match_entry, starred_part
from patchkiln.config.policy import Policy, PolicyLayer
from patchkiln.config.schema import (
    Amount,
    Count,
    Positive,
    Secret,
    Sensitive,
    Size,
    Table,
    Text,
    VariableName,
    read_toml,
    validate,
)
from patchkiln.errors import ConfigError, UnknownRepository

DAY = 24 * 3600
_ENTRY_NAME = re.compile(r"[\w*][\w.*-]*(/[\w*][\w.*-]*)*", re.ASCII)


def _beside_the_file(path: str | Path, info: ValidationInfo) -> Path:
    folder: Path = info.context or Path.cwd()
    try:
        return folder / Path(path).expanduser()
    except RuntimeError:
        raise ValueError("names a home folder that does not exist") from None


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchkiln"


def _hosts_ca_file() -> str | None:
    """What the host's own package tools trust. Like them, pass over a variable that names no file."""
    paths = (Path(os.environ.get(name, "")) for name in ("SSL_CERT_FILE", "PIP_CERT"))
    return next((str(path.absolute()) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


HostFile = Annotated[Text, AfterValidator(lambda path, info: str(_beside_the_file(path, info)))]


class SetupNetwork(Table):
    """What `setup` and `lock` may reach."""

    domains: tuple[Text, ...] = ()  # empty: any public host
    private: tuple[Text, ...] = ()
    ca_file: HostFile | None = Field(default_factory=_hosts_ca_file)
    upstream_proxy: Sensitive | None = Field(default=None, repr=False)


class Webhook(Table):
    url: Sensitive = Field(repr=False)
    secret: Secret
    repos: list[Text] | None = None  # None: all

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        if not url.startswith(("http://", "https://")):
            raise ValueError("should start with http:// or https://")
        return url

    def covers(self, repo: str) -> bool:
        return self.repos is None or match_entry(repo, self.repos) is not None


class RepoEntry(PolicyLayer):
    url: Sensitive = Field(repr=False)
    branches: list[Text] = []
    credential_helper: Sensitive | None = Field(default=None, repr=False)
    ssh_key: HostFile | None = None
    known_hosts: HostFile | None = None
    ca_file: HostFile | None = None
    network: SetupNetwork = Field(default_factory=SetupNetwork)
    setup_secrets: dict[VariableName, Secret] = {}

    @field_validator("url")
    @classmethod
    def _anchor_local_path(cls, url: str, info: ValidationInfo) -> str:
        if url.startswith("-"):
            raise ValueError("should be a path or a URL")
        is_remote = ":" in url.split("/")[0]  # git's own rule
        return url if is_remote else str(_beside_the_file(url, info))


@dataclass(frozen=True)
class RepoConfig:
    """All that the operator says about one repository."""

    name: str  # the caller's
    entry: str  # the key in the file, such as "acme/*"
    url: str = field(repr=False)
    branches: list[str]
    credential_helper: str | None = field(repr=False)
    ssh_key: str | None
    known_hosts: str | None
    ca_file: str | None
    network: SetupNetwork
    setup_secrets: dict[str, SecretStr]
    rules: OperatorRules = field(repr=False)

    def may_land(self, branch: str) -> bool:
        return branch_allowed(branch, self.branches)

    def policy(self, policy_file: bytes | None) -> Policy:
        """The operator's rules merged with the repository's policy file, if it has one."""
        return merge(self.rules, policy_file)


class OperatorConfig(Table):
    redis_url: Sensitive = Field(
        default_factory=lambda: os.environ.get("PATCHKILN_REDIS_URL") or "redis://localhost:6379/0", repr=False
    )
    data_dir: Annotated[Path, AfterValidator(_beside_the_file)] = Field(default_factory=_default_data_dir)
    concurrency: Positive = 2
    sandbox: Literal["docker", "bubblewrap"] = "docker"
    max_queued: Positive = 100_000  # for each entry
    queue_timeout: Amount = 3600
    result_ttl: Amount = 7 * DAY
    approval_ttl: Amount = 3 * DAY
    lease: Amount = 10
    cache_size: Size = ByteSize(20 << 30)
    pool_size: Count = 2
    pool_idle: Amount = 300
    defaults: PolicyLayer = Field(default_factory=PolicyLayer)
    network: SetupNetwork = Field(default_factory=SetupNetwork)
    repos: dict[str, RepoEntry] = {}
    webhooks: list[Webhook] = []

    @field_validator("redis_url")
    @classmethod
    def _is_redis(cls, url: str) -> str:
        if not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("should start with redis://, rediss:// or unix://")
        return url

    @field_validator("repos")
    @classmethod
    def _check_names(cls, repos: dict[str, RepoEntry]) -> dict[str, RepoEntry]:
        for name, entry in repos.items():
            if not _ENTRY_NAME.fullmatch(name):
                raise ValueError(f"a name is letters, digits and . _ - / *, but one is {name!r}")
            if "*" in name and "{name}" not in entry.url:
                raise ValueError(f"{name!r} is a pattern, so its url should hold {{name}}")
        return repos

    @functools.cached_property
    def _rules(self) -> dict[str, OperatorRules]:
        return {name: OperatorRules(self.defaults, entry) for name, entry in self.repos.items()}

    def repo(self, name: str) -> RepoConfig:
        key = match_entry(name, self.repos)
        if key is None:
            raise UnknownRepository(f"no repository is named {name[:200]!r}")
        entry = self.repos[key]
        url = entry.url.replace("{name}", starred_part(name, key))
        return _repo_config(
            name, key, url, entry, self.network.model_copy(update=entry.network.given()), self._rules[key]
        )


def load_config(path: Path) -> OperatorConfig:
    """Read the operator's file. Its relative paths are relative to the file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return validate(OperatorConfig, read_toml(data, str(path)), str(path), context=path.absolute().parent)


def local_repo(path: Path, overrides: dict[str, Any], operator: OperatorConfig | None = None) -> RepoConfig:
    """A repository for `patchkiln run`: any branch, and `overrides` in the place of an operator's entry."""
    path = path.resolve()
    entry = validate(RepoEntry, {"url": "/", "branches": ["*"]} | overrides, "options")
    operator = operator or OperatorConfig()
    rules = OperatorRules(operator.defaults, entry, built_in_ceilings=False)
    network = operator.network.model_copy(update=entry.network.given())
    return _repo_config(path.name, path.name, str(path), entry, network, rules)


def _repo_config(
    name: str, key: str, url: str, entry: RepoEntry, network: SetupNetwork, rules: OperatorRules
) -> RepoConfig:
    return RepoConfig(
        name=name,
        entry=key,
        url=url,
        branches=entry.branches,
        credential_helper=entry.credential_helper,
        ssh_key=entry.ssh_key,
        known_hosts=entry.known_hosts,
        ca_file=entry.ca_file,
        network=network,
        setup_secrets=entry.setup_secrets,
        rules=rules,
    )
