"""Send a project's batches to a worker, one after another, and compare each answer with the truth."""

import base64
import hashlib
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.cluster import PATCHKILN
from tests.patch.v4a_writer import write_batch
from tests.support import commit_files, git, make_repo
from tests.verdicts.history import Step

LANDED, REFUSED, EXPLAINED = "good, landed", "bad, refused", "good, refused, explained"
RIGHT = (LANDED, REFUSED, EXPLAINED)
REGRESSION, UNEXPLAINED, WRONG_TREE, ERROR = "BAD, LANDED", "GOOD, REFUSED", "WRONG TREE", "ERROR"
WRONG = (REGRESSION, UNEXPLAINED, WRONG_TREE, ERROR)


@dataclass
class Verdict:
    project: str
    number: int
    step: Step
    kind: str  # one of RIGHT or WRONG
    detail: str
    summary: str  # what Patchkiln said
    seconds: float


def replay(history, repo, client):
    """Yield a verdict for each step. After each, the branch is where the truth says that it should be."""
    name = history.project.name
    policy = {"patchkiln.toml": _initial_policy(history)}
    make_repo(repo, history.first_files | policy)
    git(repo, "tag", history.first_tag, "main")
    for number, step in enumerate(history.steps, 1):
        if step.batch.tag:
            git(repo, "tag", step.batch.tag, "main")
        tip, started = git(repo, "rev-parse", "main"), time.monotonic()
        assert _blob_ids(repo, tip) == _hashed(step.parent | policy)
        result = _answer(client.submit(name, _operations(step), branch="main", base=tip, message=step.batch.title))
        kind, detail = _branch_fault(repo, tip, result, step.candidate | policy) or _compare(step, result)
        yield Verdict(name, number, step, kind, detail, result.summary, time.monotonic() - started)

        if kind != LANDED:
            git(repo, "update-ref", "refs/heads/main", tip)
            if not step.regressions:
                commit_files(repo, _changes(step), message=step.batch.title)


def _initial_policy(history):
    with tempfile.TemporaryDirectory() as folder:
        checkout = make_repo(Path(folder), history.first_files, bare=False)
        git(checkout, "tag", history.first_tag)
        done = subprocess.run([*PATCHKILN, "init", checkout], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        # The truth is about each tree as it is sent, so the formatter is left out.
        return re.sub(rb"(?ms)^fix(_when)? = \[.*?\]\n", b"", (checkout / "patchkiln.toml").read_bytes())


def _changes(step):
    paths = sorted(step.parent | step.candidate)
    return {path: step.candidate.get(path) for path in paths if step.parent.get(path) != step.candidate.get(path)}


def _operations(step):
    operations = []
    for path, data in _changes(step).items():
        old = {path: step.parent[path]} if path in step.parent else {}
        try:
            operations += write_batch(old, {} if data is None else {path: data})
        except ValueError:  # V4A cannot write this file, for example because it has no final newline
            operations.append({"type": "write_file", "path": path, "base64": base64.b64encode(data).decode()})
    return operations


def _answer(job):
    """The job's final result. A job that asks for approval is cancelled, and its question is the answer."""
    for event in job.events(timeout=900):
        if event.type == "status" and event.data["status"] == "awaiting_approval":
            waiting = job.status()
            job.cancel()
            return waiting
    return job.result(60)


def _branch_fault(repo, old_tip, result, wanted):
    tip = git(repo, "rev-parse", "main")
    if result.status != "committed":
        return (WRONG_TREE, f"the job is {result.status}, but the branch moved") if tip != old_tip else None
    if tip != result.commit or git(repo, "rev-parse", f"{tip}^@") != old_tip:
        return WRONG_TREE, "the branch did not move by exactly the job's commit"
    if different := {path for path, _ in _blob_ids(repo, tip) ^ _hashed(wanted)}:
        return WRONG_TREE, f"these files are not as the batch has them: {sorted(different)}"
    return None


def _compare(step, result):
    if result.status == "committed":
        return (REGRESSION, "; ".join(step.regressions)) if step.regressions else (LANDED, "")
    # Every patch here applies and breaks no path rule, so a refusal for any other reason is no verdict at all.
    if result.status != "awaiting_approval" and result.reason not in ("checks_failed", "setup_failed"):
        return ERROR, f"{result.status}, {result.reason}; the truth: {'; '.join(step.regressions) or 'good'}"
    if step.regressions:
        return REFUSED, ""
    if removed := _objects_only_to_removed_tests(step, result):
        return EXPLAINED, f"the release really removed {', '.join(removed)}"
    return UNEXPLAINED, f"{result.status}, {result.reason}"


def _objects_only_to_removed_tests(step, result):
    """The tests that Patchkiln missed, if they are its only objection and the truth misses them too."""
    failed = [check for check in result.checks if check.status != "passed"]
    if any(check.failures or not check.vanished for check in failed):
        return []
    missed = {test.partition("[")[0] for check in failed for test in check.vanished}
    return sorted(missed) if missed <= set(step.removed_tests) else []


def _blob_ids(repo, commit):
    entries = [line.split("\t") for line in git(repo, "ls-tree", "-rz", commit).split("\0") if line]
    return {(path, entry) for entry, path in entries}


def _hashed(files):
    """The entries that `git ls-tree` would list for these files."""
    blobs = {path: b"blob %d\0%s" % (len(data), data) for path, data in files.items()}
    return {(path, f"100644 blob {hashlib.sha1(blob).hexdigest()}") for path, blob in blobs.items()}
