"""SARIF 2.1: the few fields that name a finding."""

import re
from collections.abc import Mapping
from typing import Annotated, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from patchkiln.errors import explain
from patchkiln.gate.report import Report, Unreadable, WorkingFolder, apply_golangci_limits, gist
from patchkiln.results import Failure
from patchkiln.text import clip, plain

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
_SARIF = re.compile(r'"runs"\s*:\s*\[|"\$schema"\s*:\s*"[^"]{0,200}sarif')


class _Object(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)


class _Artifact(_Object):
    uri: str = ""


class _Region(_Object):
    start_line: int | None = None


class _PhysicalLocation(_Object):
    artifact_location: _Artifact = Field(default_factory=_Artifact)
    region: _Region | None = None


class _Location(_Object):
    physical_location: _PhysicalLocation = Field(default_factory=_PhysicalLocation)


class _Message(_Object):
    text: str = ""


class _Rule(_Object):
    id: str = "finding"


class _Suppression(_Object):
    status: str = "accepted"


class _Result(_Object):
    rule_id: str | None = None
    rule: _Rule = Field(default_factory=_Rule)
    kind: str = "fail"
    baseline_state: str | None = None
    message: _Message = Field(default_factory=_Message)
    locations: Many[_Location] | None = None
    suppressions: Many[_Suppression] | None = None

    @property
    def stands(self) -> bool:
        suppressed = any(suppression.status == "accepted" for suppression in self.suppressions or ())
        return self.kind == "fail" and self.baseline_state != "absent" and not suppressed


class _Invocation(_Object):
    execution_successful: bool = True


class _Driver(_Object):
    name: str = ""


class _Tool(_Object):
    driver: _Driver = Field(default_factory=_Driver)


class _Run(_Object):
    tool: _Tool = Field(default_factory=_Tool)
    results: Many[_Result] | None = None  # absent when the tool could not look, as opposed to finding nothing
    invocations: Many[_Invocation] = Field(default_factory=list)


class _Log(_Object):
    runs: Many[_Run]


def parse(files: Mapping[str, str], folder: WorkingFolder, _log: str, command: str) -> Report:
    # A folder may hold other JSON too.
    texts = [text for name, text in files.items() if not name or name.endswith(".sarif") or _SARIF.search(text)]
    if not texts:
        raise Unreadable("a folder with no SARIF in it")
    try:
        logs = [_Log.model_validate_json(text) for text in texts]
    except ValidationError as error:
        raise Unreadable(f"not valid SARIF ({clip(explain(error), 200)})") from None
    runs = [run for log in logs for run in log.runs]
    finished = all(log.runs for log in logs) and all(
        run.results is not None and all(invocation.execution_successful for invocation in run.invocations)
        for run in runs
    )
    report = Report(
        kind="sarif",
        problem=None if finished else "its report says that the tool did not finish",
        failures=[_finding(result, folder) for run in runs for result in run.results or () if result.stands],
    )
    if any(run.tool.driver.name == "golangci-lint" for run in runs):
        apply_golangci_limits(report, command)
    return report


def _finding(result: _Result, folder: WorkingFolder) -> Failure:
    finding = Failure(id=plain(result.rule_id or result.rule.id), message=gist(result.message.text))
    if result.locations:
        where = result.locations[0].physical_location
        path = plain(unquote(where.artifact_location.uri.removeprefix("file://")))
        finding.file = folder.locate(path) if path else None
        finding.line = where.region.start_line if where.region else None
    return finding
