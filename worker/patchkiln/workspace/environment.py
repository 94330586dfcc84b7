"""The lowest layer: what `setup` installs, with a network but without the source."""

import os
import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from patchkiln import helpers
from patchkiln.errors import Fault, Unavailable
from patchkiln.interrupt import Interrupt
from patchkiln.text import some
from patchkiln.tree import REGULAR, File
from patchkiln.workspace.checkout import checked_out
from patchkiln.workspace.credentials import Credentials
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.tracked import TrackedFiles, files_below, written_in_copy
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import (
    ENV,
    REFUSALS,
    REPO,
    Backend,
    Egress,
    Limits,
    Sandbox,
    SandboxError,
    Spec,
)
from patchkiln_sandbox.archive import EMPTY_FOLDER, archive
from patchkiln_sandbox.storage import digest

T = TypeVar("T")
_REFUSALS_READ = 64 << 10
_STAND_INS = "written-by-setup"
_LOG_END = 8000  # characters of a log
_PACKAGES = ("node_modules", "site-packages")
_CACHES = ("__pycache__", "_cache", ".cache", ".git")
_COMMANDS = {"build", "warm", "fix", "checks", "services"}  # the keys whose commands may call a helper
_INIT = "init=/usr/local/bin/patchkiln-env-init; [ ! -x $init ] || $init"
# How pip, uv, npm, cargo, go, curl and git say that they got no answer. A 403 or a 404 is an answer.
_UNREACHABLE = re.compile(
    r"could ?n[o']t (resolve|connect)|temporary failure|name or service not known|no such host|dns error"
    r"|connection (refused|reset|timed out)|network is unreachable|failed to (connect|establish)|read timed out"
    r"|i/o timeout|operation timed out|tcp connect error|tunnel error"
    r"|\bE(AI_AGAIN|NOTFOUND|CONNRE\w+|TIMEDOUT|50[234])\b"
    r"|bad gateway|service unavailable|gateway time-?out|too many requests|(error|got|response|many):? (429|50[234])\b",
    re.IGNORECASE,
)
# pip, cargo, npm and pnpm announce that they will try again. Such a line does not mean that they gave up.
_WILL_RETRY = re.compile(r"Retry\(total=[1-9]|tr(y|ies) remaining|will retry|retries left|retrying in", re.IGNORECASE)
# A registry that cannot be found at all is left out: most often the image is a local one, and was never built.
_PULL_OUTAGE = re.compile(r"could not be pulled: .*(status:? (429|50[0234])\b|toomanyrequests)")
_HOST = re.compile(rb"(?:://(?:[^/@\s]{1,500}@)?|\bgit@)([\w.-]+(?::\d+)?)")
_PROGRESS = re.compile(r"\s*(Collecting|Download(ing|ed)|Using cached|Successfully|Requirement already)\b")


class Environment(NamedTuple):
    key: str  # a digest of the image and all that `setup` sees, even when there is no `setup`
    spec: Spec  # with its layer, if it has one
    files: list[str]  # the setup files
    commit: str  # that they are taken from


class Environments:
    def __init__(self, backend: Backend, finder: Finder) -> None:
        self._backend, self._finder = backend, finder

    def describe(self, request: CheckRequest) -> Environment:
        """The environment that the candidate needs, built or not."""
        policy, config, tree = request.policy, request.config, request.repository.tree(request.candidate)
        image = self._pin(request)
        has_layer = bool(policy.setup or policy.prepare) or helpers.PREFIX in policy.model_dump_json(include=_COMMANDS)
        files = self._finder.setup_files(request) if has_layer else []
        inputs = (
            has_layer and helpers.fingerprint(),
            policy.folder,
            policy.setup,
            policy.env,
            sorted(config.setup_secrets),
            [(p, tree.entry(p)) for p in files],
        )
        key = digest(self._backend.name, config.name, config.url, image, inputs)
        given = policy.limits
        limits = Limits(given.memory, given.cpus, given.processes, given.disk, given.output)
        return Environment(
            key, Spec(image, (key,) if has_layer else (), limits, policy.runtime), files, request.candidate
        )

    def build(self, request: CheckRequest, environment: Environment) -> None:
        """Build it unless it is there. Its key covers all that `setup` sees, so any job with that key may share it."""
        if not environment.spec.layers or self._backend.has_layer(environment.key):
            return
        set_up = partial(_set_up, request, environment)
        build_layer(self._backend, request, environment.key, _spec_for_setup(request, environment), set_up)

    def try_out(self, request: CheckRequest, environment: Environment) -> None:
        """Run `setup` now, and keep nothing. Raises StepFailed."""
        sandbox = self._backend.open(_spec_for_setup(request, environment))
        with closing(sandbox), request.interrupt.cancelling(sandbox.kill):
            _set_up(request, environment, sandbox)

    def _pin(self, request: CheckRequest) -> str:
        """This takes minutes if the image has to be built, pulled or given packages."""
        policy = request.policy
        pin = partial(self._backend.pin, policy.image, policy.system_packages, egress(request))
        try:
            return waiting(request.interrupt, pin)
        except SandboxError as error:
            said = str(error)
            if _PULL_OUTAGE.search(said) or (said.startswith("system_packages") and ends_unanswered(said)):
                raise Unavailable(said, service="registry") from error
            raise


def _spec_for_setup(request: CheckRequest, environment: Environment) -> Spec:
    bare = replace(environment.spec, layers=())
    return online(request, bare) if request.policy.setup else bare


def _set_up(request: CheckRequest, environment: Environment, sandbox: Sandbox) -> None:
    setup = request.policy.setup
    credentials = Credentials(request.config.setup_secrets if setup else {})
    workspace = without_source(request, sandbox, environment.files, credentials)
    initialise(workspace)
    run_online(workspace, "setup", setup)
    workspace.guard("setup", "setup_failed")
    credentials.scrub(sandbox, {f"{REPO}/{path}" for path in environment.files}, request.policy.limits.disk)
    if setup:
        _note_stand_ins(sandbox, environment.files)


def is_installed(path: str) -> bool:
    """Whether a path lies among packages or caches."""
    return any(name in _PACKAGES or name.endswith(_CACHES) for name in path.split("/"))


def _note_stand_ins(sandbox: Sandbox, setup_files: list[str]) -> None:
    written = [f"{REPO}/{path}".rstrip("/") for path in written_in_copy(sandbox) if not is_installed(path)]
    paths = {path.removeprefix(f"{REPO}/") for path in files_below(sandbox, written) if not is_installed(path)}
    paths.difference_update(setup_files)
    sandbox.write(archive({_STAND_INS: File(REGULAR, os.fsencode("\0".join(paths)))}))


def replace_stand_ins(request: CheckRequest, sandbox: Sandbox) -> None:
    """Setup may compile a dummy src/main.rs to get the dependencies built. The real one must look newer than that."""
    _, listing = sandbox.read([_STAND_INS], request.policy.limits.disk).get(_STAND_INS, (0, b""))
    if files := _files(request, filter(None, os.fsdecode(listing).split("\0"))):
        sandbox.write(archive(files, mtime=time.time() + 1))


def _files(request: CheckRequest, paths: Iterable[str]) -> dict[str, File]:
    return {
        f"{REPO}/{path}": file for path in paths if (file := checked_out(request.repository, request.candidate, path))
    }


def egress(request: CheckRequest) -> Egress:
    network = request.config.network
    return Egress(network.domains, network.private, network.ca_file, network.upstream_proxy)


def online(request: CheckRequest, spec: Spec) -> Spec:
    return replace(spec, egress=egress(request))


def without_source(request: CheckRequest, sandbox: Sandbox, paths: list[str], credentials: Credentials) -> Workspace:
    """Put these files of the commit, and no others, into the sandbox."""
    folders = dict.fromkeys([REPO, posixpath.normpath(f"{REPO}/{request.policy.folder}"), ENV], EMPTY_FOLDER)
    sandbox.write(archive({**folders, **_files(request, paths)}))
    return Workspace(request, sandbox, TrackedFiles(request, paths, partial=True), credentials)


def initialise(workspace: Workspace) -> None:
    """Add our helpers, and let the image fill $PATCHKILN_ENV."""
    workspace.sandbox.write(archive(helpers.files()))
    [outcome] = workspace.sandbox.run([workspace.command("setup", _INIT)])
    if not outcome.ok:
        raise Fault(f"the image's patchkiln-env-init failed:\n{outcome.log}", lasting=True)


def run_online(workspace: Workspace, name: str, scripts: list[str]) -> None:
    try:
        workspace.run(name, scripts, "setup_failed")
    except StepFailed as failure:
        if refusals := _refusals(workspace):
            raise StepFailed("setup_failed", f"{failure}\n{refusals}", failure.verdict.checks) from None
        if ends_unanswered(failure.verdict.checks[0].log):
            message = f"a registry did not answer, and {failure}"
            if hosts := _hosts_added(workspace):  # perhaps misspelt, and then no wait would help
                raise Fault(f"{message}\nThe batch names a new host: {some(sorted(hosts))}") from None
            raise Unavailable(message, service="registry") from None
        raise


def _hosts_added(workspace: Workspace) -> set[str]:
    """The hosts that the changed setup files name with the batch, and not without it."""
    request = workspace.request
    paths = [path for path in workspace.tracked.sent if path in request.differences]

    def hosts(commit: str) -> set[str]:
        files = filter(None, (checked_out(request.repository, commit, path) for path in paths))
        return {host.decode() for file in files for host in _HOST.findall(file.data)}

    return hosts(request.candidate) - hosts(request.parent)


def ends_unanswered(log: str) -> bool:
    """Whether an installer gave up for want of an answer. Trouble that it got past does not count."""
    for line in reversed(log[-_LOG_END:].splitlines()):
        if _PROGRESS.match(line):
            break
        if _UNREACHABLE.search(line) and not _WILL_RETRY.search(line):
            return True
    return False


def _refusals(workspace: Workspace) -> str:
    """Which hosts the proxy refused, and what would allow them. Tools say no more than "403" or "tunnel error"."""
    _, log = workspace.sandbox.read([REFUSALS], _REFUSALS_READ).get(REFUSALS, (0, b""))
    lines = dict.fromkeys(log.decode(errors="replace").split("\n")[:-1])
    return workspace.credentials.mask("\n".join(list(lines)[:5]))


def build_layer(
    backend: Backend, request: CheckRequest, key: str, spec: Spec, build: Callable[[Sandbox], object]
) -> None:
    """Build a layer, or wait for whoever is building it, until the request is interrupted."""

    def until_interrupted(sandbox: Sandbox) -> None:
        with request.interrupt.cancelling(sandbox.kill):
            build(sandbox)

    waiting(request.interrupt, lambda: backend.build_layer(key, spec, until_interrupted))


def waiting(interrupt: Interrupt, work: Callable[[], T]) -> T:
    """Do work that may block on another job, in a thread, so that an interrupt need not wait for it."""
    future: Future[T] = Future()
    over = threading.Event()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        over.set()

    with interrupt.cancelling(over.set):
        threading.Thread(target=copy_context().run, args=[run], name="patchkiln-layer", daemon=True).start()
        over.wait()
    return future.result()
