"""The keys of a policy, and how `[defaults]`, the operator's entry and the repository's file become one."""

import functools
import hashlib
import posixpath
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, field_validator, model_validator

from patchkiln.config.paths import check_pattern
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
ProjectName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=64)]
Package = Annotated[str, Field(pattern=r"^[a-z0-9][A-Za-z0-9+.:=~-]+$")]
Environment = dict[VariableName, Annotated[str, Field(pattern=r"^[^\x00]*$")]]
ReportKind = Literal["junit", "sarif", "log"]


def holds_tests(kind: ReportKind | None) -> bool:
    """Whether reports of this kind list tests. The others list a linter's findings."""
    return kind == "junit"


def _stay_inside(folder: str) -> str:
    folder = posixpath.normpath(folder)
    if folder.split("/")[0] in ("", "..") or "\\" in folder:
        raise ValueError("should be a folder inside the repository, relative to its root and written with /")
    return folder


Folder = Annotated[Text, AfterValidator(_stay_inside)]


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
    cwd: Folder = "."
    paths: Patterns = []  # empty: every change concerns it
    retries: Annotated[Count, Field(le=10)] = 0
    shards: Annotated[Positive, Field(le=MAX_SHARDS)] | Literal["auto"] = 1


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


class _ProjectKeys(Table):
    """How code is set up and checked. Each project has these keys, and so has the policy's top level."""

    image: Text | None = None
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


class ProjectPolicy(_ProjectKeys, _Subtable):
    """A project of a monorepo. Its commands start in its folder. Its paths, as everywhere, start at the root."""

    folder: Folder
    member_of: ProjectName | None = None  # the workspace whose environment it shares
    affected_by: list[Text] = []  # names of projects, and patterns

    @property
    def outside_paths(self) -> list[str]:
        """The patterns in `affected_by`. No project's name can be taken for one."""
        return [item for item in self.affected_by if "/" in item or "*" in item]


class _Keys(_ProjectKeys):
    projects: dict[ProjectName, ProjectPolicy] = {}
    unchecked_paths: Patterns = []  # a change to them affects no project
    runtime: Name | None = None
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


_ENVIRONMENT_KEYS = [key for key in _ProjectKeys.model_fields if key != "checks"]


class PolicyLayer(_Keys):
    """One file's or one entry's say. Only the keys in `given()` take part in the merge."""

    protected_paths: Patterns = []
    allowed_paths: Patterns | None = None

    @model_validator(mode="after")
    def _projects_fit_together(self) -> Self:
        if self.unchecked_paths and not self.projects:
            raise ValueError("unchecked_paths is for a policy with [projects]; give a single check `paths` instead")
        for name, project in self.projects.items():
            try:
                self._check_project(name, project)
            except ValueError as error:
                raise ValueError(f"projects.{name}: {error}") from None
        return self

    def _check_project(self, name: str, project: ProjectPolicy) -> None:
        patterns = set(map(check_pattern, project.outside_paths))
        if unknown := [item for item in project.affected_by if item not in self.projects and item not in patterns]:
            raise ValueError(f"affected_by: no project is named {unknown[0][:100]!r}; start a path with /")
        if taken := [check for check in project.checks if f"{name}:{check}" in self.checks]:
            raise ValueError(f"its check {taken[0]} has the name of the top-level check {name}:{taken[0]}")
        if project.member_of:
            workspace = self.projects.get(project.member_of)
            if workspace is None or workspace.member_of:
                raise ValueError("member_of: should name a project that is not itself a member")
            if own := sorted(project.model_fields_set.intersection(_ENVIRONMENT_KEYS)):
                raise ValueError(f"{own[0]}: a member shares its workspace's; set it in [projects.{project.member_of}]")


class Policy(_Keys):
    """The merged policy that a job is judged by. Every check has a timeout."""

    # Each layer's patterns stay a list of their own, so that one layer's `!` cannot undo another's pattern.
    protected_paths: list[list[str]] = []  # protected if any list matches
    allowed_paths: list[list[str]] = []  # allowed if every list matches
    checks: dict[str, Check] = {}  # with those of the projects, each named PROJECT:CHECK
    # These two are set by `by_environment`.
    project: str | None = None
    folder: str = "."  # where commands start

    @property
    def project_of_check(self) -> dict[str, str]:
        """By the check's full name. The top-level checks are not in it."""
        return {f"{name}:{check}": name for name, project in self.projects.items() for check in project.checks}

    def by_environment(self) -> list["Policy"]:
        """A policy without projects for each environment: the top level's, and then each project's with its members."""
        if not self.projects:
            return [self]
        checks: dict[str | None, dict[str, Check]] = {None: {}}
        checks |= {name: {} for name, project in self.projects.items() if not project.member_of}
        project_of = self.project_of_check
        for name, check in self.checks.items():
            owner = project_of.get(name)
            checks[owner and (self.projects[owner].member_of or owner)][name] = check
        policies = []
        for owner, own_checks in checks.items():
            keys = {key: getattr(self.projects[owner], key) for key in (*_ENVIRONMENT_KEYS, "folder")} if owner else {}
            policies.append(self.model_copy(update={**keys, "projects": {}, "project": owner, "checks": own_checks}))
        return policies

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

    def with_operators(kind: str, own: dict[str, Any]) -> dict[str, Any]:
        return {
            name: command.model_copy(update={"timeout": min(command.timeout or limits.timeout, limits.timeout)})
            for name, command in (own | getattr(defaults, kind) | getattr(entry, kind)).items()
        }

    # A project's table stands where the repository's top level would, so the operator's keys bind it in the same way.
    checks, projects = dict(repository.checks), {}
    binding = {} if entry.projects else entry.given()
    inherited = defaults.given() | {key: keys[key] for key in ("image", "parallel") if key in keys}
    for name, project in keys.get("projects", {}).items():
        chosen = inherited | project.given() | binding
        chosen["env"] = keys["env"] | project.env | entry.env
        chosen["services"] = with_operators("services", project.services)
        projects[name] = project.model_copy(update={key: chosen[key] for key in _ENVIRONMENT_KEYS if key in chosen})
        for short, check in project.checks.items():
            checks[f"{name}:{short}"] = check.model_copy(update={"cwd": project.folder} | check.given())
    keys |= {
        "projects": projects,
        "checks": with_operators("checks", checks),
        "services": with_operators("services", repository.services),
    }
    # Every value was validated in its layer. An entry's other keys, such as its URL, are dropped here.
    return Policy.model_construct(**keys)
