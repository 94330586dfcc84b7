"""Find out whether jobs would work here, and how to fix it if not."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from patchkiln import forges
from patchkiln.checks.checker import Checker
from patchkiln.config.operator import OperatorConfig, RepoConfig, local_repo, match_entry
from patchkiln.config.policy import POLICY_FILE
from patchkiln.config.projects import dependencies
from patchkiln.errors import Fault, PatchkilnError
from patchkiln.git.commit import COMMITTER
from patchkiln.git.process import git_version
from patchkiln.git.repository import Repository
from patchkiln.init.probe import find_code, import_probe
from patchkiln.interrupt import Interrupt
from patchkiln.pipeline.repositories import Repositories
from patchkiln.queue import durability
from patchkiln.queue.store import RedisFault, Store
from patchkiln.text import tail
from patchkiln.tree import Subtree
from patchkiln.worker import webhooks
from patchkiln.workspace.backends import any_backend, make_backend
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import SandboxError

# What was tested, whether it passed, and what was found or how to fix it.
Finding = tuple[str, bool, str]


def diagnose(operator: OperatorConfig, names: Sequence[str]) -> Iterator[Finding]:
    if operator.repos:
        yield from _redis(operator)
    try:
        yield "git", True, git_version().removeprefix("git ")
    except Fault as fault:
        yield "git", False, str(fault)
        return
    yield from _signing_keys(operator, names)
    try:
        backend = (
            make_backend(operator.sandbox, operator.data_dir) if operator.repos else any_backend(operator.data_dir)
        )
        yield from backend.diagnose()
    except (SandboxError, OSError) as error:
        yield "sandbox", False, str(error)
        return
    checks = Checker(lambda: backend, operator.data_dir, background=False)
    with closing(backend), closing(checks), closing(Repositories(operator.data_dir)) as repositories:
        for name in names or operator.repos or ["."]:
            if "*" in name:
                yield name, True, "a pattern; name one of its repositories to have that tested"
                continue
            try:
                config = (
                    operator.repo(name) if match_entry(name, operator.repos) else local_repo(Path(name), {}, operator)
                )
                with repositories.open(config) as repository:
                    yield from _repository(config, repository, checks)
            except PatchkilnError as error:
                yield name, False, str(error)


def _redis(operator: OperatorConfig) -> Iterator[Finding]:
    with closing(Store(operator.redis_url, retries=0)) as store:
        try:
            settings = durability.configured(store)
            disabled = [webhooks.is_disabled(store, hook, operator.webhooks) for hook in operator.webhooks]
        except RedisFault as fault:
            advice = "Correct" if fault.is_distrust else "Start it, or set"
            yield "Redis", False, f"{fault.__cause__} {advice} redis_url in the operator's file."
            return
    yield "Redis", True, f"version {settings.get('version', 'not reported')}"
    for number, is_disabled in enumerate(disabled, 1):  # by its place in the file, since its URL may be a secret
        yield f"webhook {number}", not is_disabled, webhooks.DISABLED if is_disabled else "enabled"
    if operator.redis_durable:
        yield "Redis durability", True, "not tested, since the operator's file has redis_durable"
        return
    for name, (needed, _) in durability.NEEDS.items():
        value = settings.get(name)
        if value is None:
            yield f"Redis {name}", True, f"not reported; make sure that it is `{needed}`"
        else:
            yield f"Redis {name}", value == needed, value if value == needed else durability.advice(name, value)


def _signing_keys(operator: OperatorConfig, names: Sequence[str]) -> Iterator[Finding]:
    wanted = {match_entry(name, operator.repos) or name for name in names}
    for name, entry in operator.repos.items():
        if entry.signing_key and (name in wanted or not names):
            from patchkiln.git.signing import load_signing_key

            try:
                key = load_signing_key(entry.signing_key)
            except Fault as fault:
                yield f"{name}: signing", False, str(fault)
            else:
                yield f"{name}: signing", True, f"{key.fingerprint}, for {(entry.committer or COMMITTER)[1]}"


def _repository(config: RepoConfig, repository: Repository, checks: Checker) -> Iterator[Finding]:
    repository.refresh()
    branch = repository.default_branch()
    tip = repository.tip(branch)
    assert tip
    yield f"{config.name}: access", True, f"{branch} is at {tip[:12]}"
    if forge := forges.connect(config):
        try:
            forge.check_access()
        except Fault as fault:
            yield f"{config.name}: forge", False, str(fault)
        else:
            yield f"{config.name}: forge", True, "the credential can read the repository"

    policy = config.policy_in(repository.tree(tip))
    if not policy.checks:
        advice = "no checks; run `patchkiln init` in the repository, and commit patchkiln.toml"
        yield f"{config.name}: policy", policy.allow_no_checks, "no checks" if policy.allow_no_checks else advice
        return
    yield f"{config.name}: policy", True, f"checks: {', '.join(policy.checks)}"

    whole = CheckRequest(config, policy, repository, tip, tip, tip, Interrupt(), emit=lambda _: None)
    for name, needs in dependencies(policy, repository.tree(tip)).items():
        folder = policy.projects[name].folder
        if folder != "." and not repository.tree(tip).list(folder):
            yield f"{config.name}: project {name}", False, f"{branch} has no folder {folder}; correct {POLICY_FILE}"
        elif needs:
            yield f"{config.name}: project {name}", True, f"is also checked for a change to {', '.join(sorted(needs))}"
    for request in whole.by_environment:
        label = f"{config.name}: {request.policy.project}" if request.policy.project else f"{config.name}:"
        try:
            yield from _environment(label, request, checks, branch) if request.policy.checks else ()
        except Fault as fault:
            if not request.policy.project:
                raise
            yield f"{label} environment", False, str(fault)


def _environment(label: str, request: CheckRequest, checks: Checker, branch: str) -> Iterator[Finding]:
    policy = request.policy
    # Without Python code to look for, this still proves the image, setup, prepare, build and services.
    is_other_language = policy.project and "python" not in (policy.image or "python")
    tree = Subtree(request.repository.tree(request.tip), policy.folder)
    modules = [] if is_other_language else find_code(tree)[1]
    probe = f"cd {shlex.quote(policy.folder)} && {import_probe(modules)}" if modules else "true"
    verdict = checks.execute(request, probe)
    if verdict.passed:
        yield f"{label} environment", True, f"checks load {', '.join(modules)} from the copy" if modules else "built"
        request = replace(request, only=list(policy.checks))
        verdict = request.gate.decide(checks.check(request))
        warning = "" if verdict.passed else f"as {branch} stands, they reject every batch that does not fix this:\n"
        yield f"{label} checks", verdict.passed, warning + verdict.summary
    elif verdict.checks and verdict.checks[0].name == "exec":
        advice = "Install the project in `prepare` (`pip install --no-deps -e .`), or set PYTHONPATH in `env`."
        yield f"{label} environment", False, f"{tail(verdict.checks[0].log)}\n{advice}"
    else:
        yield f"{label} environment", False, verdict.summary
