"""The operator's file: which repositories are served, with what credentials, and on what terms."""

import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from patchkiln.config.forge import ForgeSettings
from patchkiln.config.policy import POLICY_FILE, OperatorRules, Policy, PolicyLayer, merge
from patchkiln.config.schema import (
    Amount,
    BaseUrl,
    Count,
    Flag,
    Positive,
    Secret,
    Sensitive,
    Size,
    Table,
    Text,
    VariableName,
    beside_the_file,
    read_toml,
    validate,
)
from patchkiln.errors import ConfigError, UnknownRepository
from patchkiln.tree import EXECUTABLE, REGULAR, Tree

DAY = 24 * 3600
_ENTRY_NAME = re.compile(r"[\w*][\w.*-]*(/[\w*][\w.*-]*)*", re.ASCII)


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchkiln"


def _default_state_dir() -> Path:
    """`up` expands it. No other command uses it, and a worker's user may have no home."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "patchkiln"


def _hosts_ca_file() -> str | None:
    """What the host's own package tools trust. Like them, pass over a variable that names no file."""
    paths = (Path(os.environ.get(name, "")) for name in ("SSL_CERT_FILE", "PIP_CERT"))
    return next((str(path.absolute()) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


HostFile = Annotated[Text, AfterValidator(lambda path, info: str(beside_the_file(path, info)))]


def _is_remote(url: str) -> bool:
    return ":" in url.split("/")[0]  # git's own rule


def _name_and_email(value: object) -> object:
    found = isinstance(value, str) and re.fullmatch(r"([^<>]+)<([^<>\s]+)>", value.strip())
    if not found or not found[0].isprintable():
        raise ValueError('should look like "Name <email>"')
    return found[1].strip(), found[2]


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
    committer: Annotated[tuple[str, str], BeforeValidator(_name_and_email)] | None = None
    signing_key: HostFile | None = None
    branch_ttl: Amount | None = None  # None: Patchkiln's own branches never expire
    forge: ForgeSettings | None = None
    network: SetupNetwork = Field(default_factory=SetupNetwork)
    setup_secrets: dict[VariableName, Secret] = {}

    @field_validator("url")
    @classmethod
    def _anchor_local_path(cls, url: str, info: ValidationInfo) -> str:
        if url.startswith("-"):
            raise ValueError("should be a path or a URL")
        return url if _is_remote(url) else str(beside_the_file(url, info))

    @model_validator(mode="after")
    def _locates_its_forge(self) -> Self:
        if self.forge:
            self.forge.locate(self.url.replace("{name}", "owner/name"))
        elif self.branch_ttl and _is_remote(self.url):
            raise ValueError("branch_ttl needs a forge, to tell which branches have an open pull request")
        return self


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
    committer: tuple[str, str] | None  # a name and an email
    signing_key: str | None
    branch_ttl: float | None
    network: SetupNetwork
    setup_secrets: dict[str, SecretStr]
    rules: OperatorRules = field(repr=False)
    forge: ForgeSettings | None = None
    public_url: str | None = None  # of `patchkiln serve`
    delivery_timeout: float = DAY

    def may_land(self, branch: str) -> bool:
        return branch_allowed(branch, self.branches)

    def policy(self, policy_file: bytes | None) -> Policy:
        """The operator's rules merged with the repository's policy file, if it has one."""
        return merge(self.rules, policy_file)

    def policy_in(self, tree: Tree) -> Policy:
        entry = tree.entry(POLICY_FILE)
        if entry and entry.mode not in (REGULAR, EXECUTABLE):
            raise ConfigError(f"{POLICY_FILE} is not a regular file")
        return self.policy(tree.read(POLICY_FILE) if entry else None)


class OperatorConfig(Table):
    redis_url: Sensitive = Field(
        default_factory=lambda: os.environ.get("PATCHKILN_REDIS_URL") or "redis://localhost:6379/0", repr=False
    )
    redis_durable: Flag = False  # the operator's word, in the place of Redis's own settings
    data_dir: Annotated[Path, AfterValidator(beside_the_file)] = Field(default_factory=_default_data_dir)
    state_dir: Annotated[Path, AfterValidator(beside_the_file)] = Field(default_factory=_default_state_dir)
    concurrency: Positive = 2
    sandbox: Literal["docker", "bubblewrap"] = "docker"
    max_queued: Positive = 100_000  # for each entry
    queue_timeout: Amount = 3600
    result_ttl: Amount = 7 * DAY
    approval_ttl: Amount = 3 * DAY
    delivery_timeout: Amount = DAY
    lease: Amount = 10
    cache_size: Size = ByteSize(20 << 30)
    pool_size: Count = 3  # a job that fails uses three sandboxes
    pool_idle: Amount = 300
    check_ahead: Flag = True
    public_url: BaseUrl | None = None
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
        network = self.network.model_copy(update=entry.network.given())
        config = _repo_config(name, key, url, entry, network, self._rules[key])
        return replace(config, public_url=self.public_url, delivery_timeout=self.delivery_timeout)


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
        committer=entry.committer,
        signing_key=entry.signing_key,
        branch_ttl=entry.branch_ttl,
        network=network,
        setup_secrets=entry.setup_secrets,
        rules=rules,
        forge=entry.forge,
    )


OWN_BRANCHES = "patchkiln/*"

# What `*` stands for goes into a URL or a path, so it is never a climb, an option, or a second spelling ("x.git").
_SAFE_SEGMENT = re.compile(r"(?!.*\.\.)\w[\w.-]{0,99}(?<!\.)(?<!\.git)", re.ASCII | re.IGNORECASE)


def match_entry(name: str, entries: Iterable[str]) -> str | None:
    """The entry that serves `name`: an exact one, else the most specific pattern."""
    # Hosts ignore case, so "acme/Vault" must not slip past the entry "acme/vault" to the laxer "acme/*".
    fitting = [entry for entry in entries if _fits(name.lower(), entry.lower())]
    best = max(fitting, key=lambda entry: (*_specificity(entry), _fits(name, entry), entry), default=None)
    return best if best is not None and _fits(name, best) else None


def starred_part(name: str, entry: str) -> str:
    """What `{name}` means in the entry's URL: the segments of `name` that hold the entry's `*`, or all of it."""
    pairs = zip(name.split("/"), entry.split("/"), strict=True)
    return "/".join(segment for segment, pattern in pairs if "*" in pattern) or name


def branch_allowed(branch: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(branch, pattern) for pattern in (OWN_BRANCHES, *patterns))


def _specificity(entry: str) -> tuple[bool, int]:
    return "*" not in entry, len(entry.replace("*", ""))


def _fits(name: str, entry: str) -> bool:
    segments, patterns = name.split("/"), entry.split("/")
    return len(segments) == len(patterns) and all(
        _SAFE_SEGMENT.fullmatch(segment) and fnmatchcase(segment, pattern) if "*" in pattern else segment == pattern
        for segment, pattern in zip(segments, patterns, strict=True)
    )
