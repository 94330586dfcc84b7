"""The Celery task `patchkiln.submit`, for backends that have only Celery.

It queues the job and gives up its slot. Its Celery request waits on the job's record until a steward completes it.
"""

import functools
from typing import Any

from celery import Celery, Task
from celery.app.task import Context
from celery.exceptions import Ignore
from celery.result import denied_join_result

from patchkiln.client.client import Client
from patchkiln.client.options import SubmitOptions
from patchkiln.config.operator import match_entry
from patchkiln.errors import BadRequest, PatchkilnError, UnknownRepository
from patchkiln.queue.store import Store
from patchkiln.worker.replies import Request, park
from patchkiln.worker.settings import Settings

TASK = "patchkiln.submit"
QUEUE = "patchkiln"
_REQUEST_FIELDS = ("id", "root_id", "chain", "callbacks", "chord", "group", "group_index", "ignore_result")


def register(app: Celery, settings: Settings) -> None:
    url = settings.current().redis_url
    connect = functools.cache(lambda: (Client(url), Store(url)))  # first called in a pool child, after the fork

    @app.task(name=TASK, bind=True, shared=False, throws=(PatchkilnError,), max_retries=100)
    def submit(task: "Task[Any, Any]", /, repo: str, calls: object, **options: Any) -> dict[str, Any]:
        if unknown := sorted(options.keys() - SubmitOptions.__optional_keys__):
            raise BadRequest(f"unknown options: {', '.join(unknown)}")
        options["key"] = options.get("key") or f"celery task {task.request.id}"
        client, store = connect()
        try:
            job = client.submit(repo, calls, **options)
        except UnknownRepository as error:
            if match_entry(repo, settings.current().repos):  # this worker is new, and has yet to publish its entries
                raise task.retry(exc=error, countdown=0.2) from None
            raise
        if park(store, job.id, {name: getattr(task.request, name, None) for name in _REQUEST_FIELDS}):
            raise Ignore
        return job.status().model_dump(mode="json")


def complete(app: Celery, parked: Request, result: dict[str, Any]) -> None:
    """Do what Celery does when a task returns: send its callbacks and the rest of its chain, and store the result."""
    request = Context(parked)
    lineage: dict[str, Any] = {"parent_id": request.id, "root_id": request.root_id}
    with denied_join_result():  # else the app subscribes to the result of each task that it sends
        for callback in parked["callbacks"] or ():
            app.signature(callback).apply_async((result,), **lineage)
        if chain := parked["chain"]:  # the next task is the last
            app.signature(chain[-1]).apply_async((result,), chain=chain[:-1], **lineage)
        app.backend.mark_as_done(parked["id"], result, request=request)
