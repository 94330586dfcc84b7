"""Carry a CheckRequest to another slot, which may be on another host, so that it can run a shard of the checks."""

from collections.abc import Callable
from dataclasses import dataclass

from patchkiln import tracing
from patchkiln.config.operator import RepoConfig
from patchkiln.errors import Fault
from patchkiln.git.repository import Repository
from patchkiln.interrupt import Interrupt
from patchkiln.pipeline.candidates import rebuild
from patchkiln.pipeline.policies import PolicySource
from patchkiln.pipeline.state import JobStore
from patchkiln.results import Model
from patchkiln.workspace.request import CheckRequest, OtherSlots
from patchkiln_sandbox.storage import digest


class _Described(Model):
    parent: str
    candidate: str
    tip: str
    branch: str | None
    policy_source: PolicySource
    fingerprint: str
    tags: str  # a digest
    must_pass: list[str]
    only: list[str]
    extra_args: list[str]
    reuse_passes: bool
    require_approval: bool
    all_pass: bool = False


@dataclass(frozen=True)
class SlotsForRequest:
    """Puts a line that describes the request before each shard."""

    slots: OtherSlots
    request: CheckRequest
    policy_source: PolicySource

    def idle(self) -> int:
        return self.slots.idle()

    def run(self, shard: bytes, receive: Callable[[bytes], None], interrupt: Interrupt) -> bool:
        request = self.request
        described = _Described(
            parent=request.parent,
            candidate=request.candidate,
            tip=request.tip,
            branch=request.branch,
            policy_source=self.policy_source,
            fingerprint=request.policy.fingerprint,
            tags=_tags(request.repository),
            must_pass=list(request.must_pass),
            only=list(request.only),
            extra_args=list(request.extra_args),
            reuse_passes=request.reuse_passes,
            require_approval=request.require_approval,
            all_pass=request.all_pass,
        )
        with tracing.span("shard"):
            return self.slots.run(described.model_dump_json().encode() + b"\n" + shard, receive, interrupt)


def unpack(
    sent: bytes, config: RepoConfig, repository: Repository, store: JobStore, interrupt: Interrupt
) -> tuple[CheckRequest, bytes]:
    """The request and the shard that `SlotsForRequest` sent. Raises Fault if the request would not be the same here."""
    line, _, shard = sent.partition(b"\n")
    described = _Described.model_validate_json(line)
    # Commits are the same everywhere, so the remote is asked only if tags differ or a commit is missing.
    if _tags(repository) != described.tags:
        repository.refresh()
    for commit in (described.tip, described.policy_source.commit, described.parent, described.candidate):
        if not rebuild(repository, store, commit):
            raise Fault(f"commit {commit[:12]} is gone")
    if _tags(repository) != described.tags:
        raise Fault("the repository's tags have changed since the job began")
    policy = described.policy_source.read(config, repository)
    if policy.fingerprint != described.fingerprint:
        raise Fault("this worker's file gives the repository another policy than the job's worker has")
    request = CheckRequest(
        config=config,
        policy=policy,
        repository=repository,
        interrupt=interrupt,
        emit=lambda _: None,
        cache=store.runs,
        **described.model_dump(exclude={"policy_source", "fingerprint", "tags"}),
    )
    return request, shard


def _tags(repository: Repository) -> str:
    return digest(sorted(repository.tags().items()))
