"""Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from patchkiln.client.asynchronous import AsyncClient as AsyncClient
    from patchkiln.client.asynchronous import AsyncDraft as AsyncDraft
    from patchkiln.client.asynchronous import AsyncJob as AsyncJob
    from patchkiln.client.client import Client as Client
    from patchkiln.client.draft import Draft as Draft
    from patchkiln.client.job import Job as Job
    from patchkiln.errors import BadRequest as BadRequest
    from patchkiln.errors import Fault as Fault
    from patchkiln.errors import KeyReused as KeyReused
    from patchkiln.errors import NotAllowed as NotAllowed
    from patchkiln.errors import PatchkilnError as PatchkilnError
    from patchkiln.errors import QueueFull as QueueFull
    from patchkiln.errors import RequestTooLarge as RequestTooLarge
    from patchkiln.errors import StaleDraft as StaleDraft
    from patchkiln.errors import StillOpen as StillOpen
    from patchkiln.errors import UnknownDraft as UnknownDraft
    from patchkiln.errors import UnknownJob as UnknownJob
    from patchkiln.errors import UnknownRepository as UnknownRepository
    from patchkiln.errors import WrongState as WrongState
    from patchkiln.results import Event as Event
    from patchkiln.results import JobResult as JobResult
    from patchkiln.results import ListedJob as ListedJob
    from patchkiln.results import WorkerStatus as WorkerStatus

# Names load on first use, so that `patchkiln run` does not pay for the Redis client.
_EXPORTS = {
    "client.asynchronous": "AsyncClient AsyncDraft AsyncJob",
    "client.client": "Client",
    "client.draft": "Draft",
    "client.job": "Job",
    "errors": "BadRequest Fault KeyReused NotAllowed PatchkilnError QueueFull RequestTooLarge StaleDraft StillOpen "
    "UnknownDraft UnknownJob UnknownRepository WrongState",
    "results": "Event JobResult ListedJob WorkerStatus",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
