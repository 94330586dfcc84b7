"""Finished runs, remembered by tree, tags, environment and policy: the next job's baseline, and a draft's passes."""

import zlib
from functools import cached_property

from pydantic import ValidationError

from patchkiln.checks.plan import Planned
from patchkiln.config.policy import holds_tests
from patchkiln.gate.assessing import CheckRun, needs_baseline
from patchkiln.gate.report import Report
from patchkiln.results import Model
from patchkiln.workspace.checkout import all_tags
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.storage import digest

_FORMAT = 2
_LOG_KEPT = 2000  # characters


class Remembered(Model):
    run: CheckRun
    changed: str  # the name of its $PATCHKILN_CHANGED
    at: float  # seconds since the epoch
    passed: bool = False  # as a candidate
    seen_twice: list[tuple[str, str | None]] = []  # the failed tests, with their subtests, that a later job saw too


class _Record(Model):
    checks: dict[str, Remembered]


class Records:
    """What is remembered of one commit. A run with extra arguments is neither read nor written."""

    def __init__(self, request: CheckRequest, environment_key: str) -> None:
        self._request, self._environment_key = request, environment_key
        self._cache = None if request.extra_args else request.cache
        self._new: dict[str, Remembered] = {}

    @cached_property
    def _key(self) -> str:
        request = self._request
        tree, tags = request.repository.tree_id(request.candidate), all_tags(request.repository)
        return digest(_FORMAT, tree, tags, self._environment_key, request.policy.fingerprint)

    @cached_property
    def known(self) -> dict[str, Remembered]:
        if self._cache is None or (data := self._cache.get(self._key)) is None:
            return {}
        try:
            return _Record.model_validate_json(zlib.decompress(data)).checks
        except (zlib.error, ValidationError):
            return {}  # written by another release, or cut short

    def passed(self, planned: Planned) -> CheckRun | None:
        """The run in which this check passed, if it can stand in for a new one."""
        known, request = self.known.get(planned.name), self._request
        if not known or not known.passed or known.changed != planned.changed.name:
            return None
        if (
            request.must_pass
            and holds_tests(planned.check.report)
            and not needs_baseline(request.policy, planned.check)
        ):
            return None  # the names of its tests were not kept
        return known.run.model_copy(update={"result": known.run.result.model_copy(update={"reused": True})})

    def add(self, planned: Planned, record: Remembered) -> None:
        if self._cache is not None:
            run = record.run
            result = run.result.model_copy(update={"log": run.result.log[-_LOG_KEPT:]})
            report = (
                run.report
                if needs_baseline(self._request.policy, planned.check)
                else run.report and Report(kind=run.report.kind)
            )
            kept = CheckRun(result=result, report=report)
            self._new[planned.name] = record.model_copy(update={"run": kept})

    def save(self) -> None:
        if self._cache is not None and self._new:
            complete = len(self._new) == len(self._request.policy.checks)
            record = _Record(checks=self._new if complete else self.known | self._new)
            self._cache.put(self._key, zlib.compress(record.model_dump_json().encode(), 1))
