"""Keyword arguments that several methods share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from patchkiln.jobs.request import Priority


class JobOptions(TypedDict, total=False):
    key: str | None  # an idempotency key: the same key and request give the same job
    priority: Priority
    metadata: Mapping[str, Any] | None  # returned as sent


class LandOptions(JobOptions, total=False):
    branch: str | None  # default: a new branch, patchkiln/<job id>
    message: str | None
    author: str | tuple[str, str] | None  # "Name <email>"
    expect: str | None  # land only on this tip, with no merging
    replace: bool  # rebuild the branch on the base, if Patchkiln made every commit that this drops
    dry_run: bool
    must_pass: Sequence[str]  # ids of tests that must run and pass
    require_approval: bool


class SubmitOptions(LandOptions, total=False):
    base: str | None  # the commit that the model read; default: the branch's tip
