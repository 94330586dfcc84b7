"""The keys of a policy, and how `[defaults]`, the operator's entry and the repository's file become one."""

import functools
import hashlib
import posixpath
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, field_validator

from patchkiln.config.schema import (
    Amount,
    Count,
    Flag,
    Patterns,
    Positive,
    Size,
    Table,
    Text,
    VariableName,
    read_toml,
    validate,
)
from patchkiln.errors import ConfigError

POLICY_FILE = "patchkiln.toml"
OPERATOR_ONLY = ("allow_no_checks", "allow_exec")
MAX_SHARDS = 64

Name = Annotated[str, Field(pattern=r"^\w[\w.:-]*$", max_length=64)]
Package = Annotated[str, Field(pattern=r"^[a-z0-9][A-Za-z0-9+.:=~-]+$")]
Environment = dict[VariableName, Annotated[str, Field(pattern=r"^[^\x00]*$")]]
ReportKind = Literal["junit", "sarif", "log"]


def holds_tests(kind: ReportKind | None) -> bool:
    """Whether reports of this kind list tests. The others list a linter's findings."""
    return kind == "junit"


class _Subtable(Table):
    @classmethod
    def _describe_unknown(cls, key: str) -> str:
        # A line added at the end of a file falls into the last table.
        if key in PolicyLayer.model_fields:
            return f"unknown key {key!r} (it belongs above the [table] headers)"
        return super()._describe_unknown(key)


class Check(_Subtable):
    run: Text
    report: ReportKind | None = None
    timeout: Amount | None = None
    env: Environment = {}
    cwd: Text = "."
    paths: Patterns = []  # empty: every change concerns it
    retries: Annotated[Count, Field(le=10)] = 0
    shards: Annotated[Positive, Field(le=MAX_SHARDS)] | Literal["auto"] = 1

    @field_validator("cwd")
    @classmethod
    def _stay_inside(cls, cwd: str) -> str:
        cwd = posixpath.normpath(cwd)
        if cwd.split("/")[0] in ("", "..") or "\\" in cwd:
            raise ValueError("should be a folder inside the repository, relative to its root and written with /")
        return cwd


class Service(_Subtable):
    run: Text
    ready: Text | None = None
    timeout: Amount = 60
    env: Environment = {}


class LimitsConfig(_Subtable):
    memory: Size = ByteSize(2 << 30)
    cpus: Amount = 2.0
    processes: Positive = 1024
    disk: Size = ByteSize(2 << 30)
    output: Size = ByteSize(256 << 10)
    timeout: Amount = 900.0  # for any one command

    @field_validator("memory")
    @classmethod
    def _enough_to_start(cls, memory: ByteSize) -> ByteSize:
        if memory < 6 << 20:
            raise ValueError('should be at least "6MiB"; a bare number is in bytes')
        return memory


class _Keys(Table):
    image: Text | None = None
    runtime: Name | None = None
    system_packages: list[Package] = []
    setup_files: Patterns = []
    setup: list[Text] = []
    prepare: list[Text] = []
    build: list[Text] = []
    warm: list[Text] | None = None  # None: the built-in warming
    fix: list[Text] = []
    fix_when: Patterns = []  # empty: for every batch
    fix_paths: Patterns = []
    lock: list[Text] = []
    lock_paths: Patterns = []
    env: Environment = {}
    checks: dict[Name, Check] = {}
    services: dict[Name, Service] = {}
    parallel: Flag = False
    grace_period: Annotated[float, Field(ge=0, strict=True)] = 2.0  # seconds for the other checks; may be inf
    gate: Literal["all_pass", "no_new_failures"] = "all_pass"
    vanished_tests: Literal["reject", "approve", "report"] = "reject"
    ambiguous: Literal["refuse", "first"] = "refuse"
    max_changed_files: Positive = 100_000
    max_changed_lines: Positive | None = None
    max_changed_bytes: Size = ByteSize(256 << 20)
    require_approval: Flag = False
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    allow_no_checks: Flag = False
    allow_exec: Flag = False


class PolicyLayer(_Keys):
    """One file's or one entry's say. Only the keys in `given()` take part in the merge."""

    protected_paths: Patterns = []
    allowed_paths: Patterns | None = None


class Policy(_Keys):
    """The merged policy that a job is judged by. Every check has a timeout."""

    # Each layer's patterns stay a list of their own, so that one layer's `!` cannot undo another's pattern.
    protected_paths: list[list[str]] = []  # protected if any list matches
    allowed_paths: list[list[str]] = []  # allowed if every list matches

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


@functools.lru_cache(maxsize=256)
def parse_policy(data: bytes) -> PolicyLayer:
    """Read a repository's policy file."""
    layer = validate(PolicyLayer, read_toml(data, POLICY_FILE), POLICY_FILE)
    for key in OPERATOR_ONLY:
        if key in layer.model_fields_set:
            raise ConfigError(f"{POLICY_FILE}: {key}: only the operator may set this")
    # Any other runtime that the engine has may be weaker than its default.
    if layer.runtime not in (None, "runsc"):
        raise ConfigError(f'{POLICY_FILE}: runtime: only the operator may choose a runtime other than "runsc"')
    return layer


PROTECTED_BY_DEFAULT = (
    "/.github/workflows/",
    "/.github/actions/",
    "/.gitea/workflows/",
    "/.forgejo/workflows/",
    "/.gitlab-ci.yml",
    "/.gitlab/ci/",
    "/.circleci/",
    "/.buildkite/",
    "/.woodpecker/",
    "/.woodpecker.y*ml",
    "/.drone.yml",
    "/.travis.yml",
    "/azure-pipelines.y*ml",
    "/bitbucket-pipelines.yml",
    "/Jenkinsfile",
    # Once these have landed, the worker fetches from the URLs in them.
    "/.gitmodules",
    "/.lfsconfig",
)
_SIZE_LIMITS = ("max_changed_files", "max_changed_lines", "max_changed_bytes")


@dataclass(frozen=True, eq=False)
class OperatorRules:
    """The operator's side of the merge, for one entry."""

    defaults: PolicyLayer
    entry: PolicyLayer
    # False for `patchkiln run`: with no operator to raise a built-in limit, the repository's file may.
    built_in_ceilings: bool = True


@functools.lru_cache(maxsize=256)
def merge(rules: OperatorRules, policy_file: bytes | None) -> Policy:
    defaults, entry, repository = rules.defaults, rules.entry, parse_policy(policy_file or b"")
    operator = defaults.given() | entry.given()
    keys = defaults.given() | repository.given() | entry.given()

    def lowest(built_in: dict[str, Any], ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
        ceilings = built_in | ours if rules.built_in_ceilings else ours
        return {
            key: min(filter(None, (ceilings.get(key), theirs.get(key))), default=default)
            for key, default in built_in.items()
        }

    limits = LimitsConfig(
        **lowest(dict(LimitsConfig()), defaults.limits.given() | entry.limits.given(), repository.limits.given())
    )
    keys |= lowest({key: Policy.model_fields[key].default for key in _SIZE_LIMITS}, operator, repository.given())
    keys |= {
        "limits": limits,
        "runtime": operator.get("runtime", repository.runtime),
        "require_approval": operator.get("require_approval") or repository.require_approval,
        "env": defaults.env | repository.env | entry.env,
        "protected_paths": [
            [f"/{POLICY_FILE}"],
            [*PROTECTED_BY_DEFAULT, *defaults.protected_paths, *entry.protected_paths],
            repository.protected_paths,
        ],
        "allowed_paths": [
            layer.allowed_paths for layer in (defaults, entry, repository) if layer.allowed_paths is not None
        ],
    }
    for kind in ("checks", "services"):
        by_name = getattr(repository, kind) | getattr(defaults, kind) | getattr(entry, kind)
        keys[kind] = {
            name: command.model_copy(update={"timeout": min(command.timeout or limits.timeout, limits.timeout)})
            for name, command in by_name.items()
        }
    # Every value was validated in its layer. An entry's other keys, such as its URL, are dropped here.
    return Policy.model_construct(**keys)
