"""How `[defaults]`, the operator's entry and the repository's file become one policy."""

import functools
from dataclasses import dataclass
from typing import Any

from patchkiln.config.policy import POLICY_FILE, Limits, Policy, PolicyLayer, parse_policy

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

    limits = Limits(**lowest(dict(Limits()), defaults.limits.given() | entry.limits.given(), repository.limits.given()))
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
