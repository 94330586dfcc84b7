"""What a slot does when no job needs it: run a shard of another slot's checks, or check a draft ahead."""

import time
from collections.abc import Callable
from functools import partial

import structlog

from patchkiln.config.operator import OperatorConfig, RepoConfig
from patchkiln.errors import PatchkilnError
from patchkiln.git.waits import RemoteWaits
from patchkiln.interrupt import Interrupted
from patchkiln.jobs import steps
from patchkiln.jobs.job import DraftState, JobRecord, Progress
from patchkiln.jobs.request import JobRequest
from patchkiln.pipeline.checks import AheadChecks, NotAhead
from patchkiln.pipeline.run import Pipeline
from patchkiln.pipeline.state import Released
from patchkiln.queue.idle_tasks import IdleTask, Kind
from patchkiln.queue.store import Store
from patchkiln.workspace.environment import waiting
from patchkiln.workspace.workspace import StepFailed

log = structlog.get_logger()


def run_idle_task(store: Store, config: OperatorConfig, pipeline: Pipeline) -> None:
    """Run one task, if one is on offer. Its failure is only logged, since the job that reads it does without it."""
    kinds: list[Kind] = ["shard", "ahead"] if config.check_ahead else ["shard"]
    task = IdleTask.claim(store, kinds, list(config.repos), config.lease)
    if task is None:
        return
    with structlog.contextvars.bound_contextvars(task=task.kind, task_id=task.id, repo=task.repo), task.heartbeat():
        try:
            # In a thread, so that the slot is free as soon as the task is stopped, even during a fetch or a pull.
            waiting(task.interrupt, partial(_run, task, config.repo(task.repo), pipeline))
        except (Interrupted, Released, NotAhead):
            log.info("task stopped")
        except (PatchkilnError, StepFailed, OSError) as error:
            log.warning("task failed", error=str(error))
        except Exception:
            log.exception("task crashed")
        else:
            log.info("task done")


def _run(task: IdleTask, config: RepoConfig, pipeline: Pipeline) -> None:
    with RemoteWaits(task.interrupt).watching():
        _WORK[task.kind](task, config, pipeline)


def _run_shard(task: IdleTask, config: RepoConfig, pipeline: Pipeline) -> None:
    pipeline.run_shard(task.input, config, task, task.interrupt, task.send)
    task.finish()


def _check_ahead(task: IdleTask, config: RepoConfig, pipeline: Pipeline) -> None:
    """Take the path of the draft's `check`, which runs nothing that the path rules refuse or a person must approve."""
    draft = DraftState.model_validate_json(task.input)
    request = JobRequest(repo=draft.repo, draft=draft.id, head=draft.head, step=steps.RunChecks())
    job = JobRecord(task.id, request, time.time(), Progress(), draft)
    checks = AheadChecks(pipeline.checker, task.send, task.emit)
    outcome = pipeline.run(job, config, task, task, checks)
    if job.progress.verdict:
        task.finish(checks.last_answer, passed=outcome.status == "verified")


_WORK: dict[str, Callable[[IdleTask, RepoConfig, Pipeline], None]] = {"shard": _run_shard, "ahead": _check_ahead}
