"""Ask a worker for what is needed to work on a candidate elsewhere: the commit, and the policy that judges it."""

import base64
import json

from patchkiln.client.job import Job, raise_unless_ok
from patchkiln.client.transport import Transport
from patchkiln.config.policy import Policy
from patchkiln.config.schema import validate
from patchkiln.errors import WrongState
from patchkiln.jobs.request import JobRequest
from patchkiln.results import JobResult

TIMEOUT = 120.0


def candidate_of(job: JobResult) -> str:
    if job.candidate is None:
        cause = "its calls did not apply" if job.reason == "patch_failed" else f"it is {job.status}"
        raise WrongState(f"job {job.job_id} has no candidate{'' if job.final else ' yet'}: {cause}")
    return job.candidate


def fetch_bundle(transport: Transport, repo: str, commit: str) -> bytes:
    """A git bundle whose HEAD is the commit, unsigned if it is on no branch. It lacks what a clone can fetch."""
    return base64.b64decode(_show(transport, repo, commit, "bundle"))


def fetch_policy(transport: Transport, repo: str, commit: str, branch: str | None) -> Policy:
    """The operator's rules merged with the policy file that the branch has now."""
    return validate(Policy, json.loads(_show(transport, repo, commit, "policy", branch)), "the worker's policy")


def _show(transport: Transport, repo: str, commit: str, form: str, branch: str | None = None) -> str:
    request = JobRequest.of(repo=repo, branch=branch, step={"action": "show", "commit": commit, "form": form})
    return raise_unless_ok(Job(transport, transport.submit(request)).result(TIMEOUT)).text or ""
