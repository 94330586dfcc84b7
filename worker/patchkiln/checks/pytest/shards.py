"""Splitting a suite into shards, and making one run of theirs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from patchkiln.checks.pytest.maps import SuiteMap
from patchkiln.checks.pytest.orders import Message, Shard, file_of
from patchkiln.config.policy import MAX_SHARDS, Check
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.report import ALL_SKIPPED, NO_TESTS, Report

SHORTEST = 1.5  # seconds of work, below which "auto" makes no further shard
UNEVEN = 0.03  # of a shard's time: what may be lost to keep a file whole
_NOTHING_COLLECTED = 5  # pytest's exit status


def most_shards(check: Check, suite: SuiteMap | None) -> int:
    if check.shards != "auto":
        return check.shards
    return max(min(int(suite.seconds / SHORTEST), MAX_SHARDS), 1) if suite else 1


def split(suite: SuiteMap | None, count: int) -> list[Shard]:
    """Give each shard a stretch of the suite in its usual order, so that most tests keep their neighbours."""
    by_file: dict[str, list[tuple[str, float, int]]] = defaultdict(list)
    for test in suite.tests if suite else ():
        by_file[file_of(test[0])].append(test)
    share = (suite.seconds / count if suite else 0) or 1
    files: dict[str, list[int]] = {}
    functions: dict[str, int] = {}
    done = 0.0

    def owner(at: float) -> int:
        return min(int(at / share), count - 1)

    for file, tests in by_file.items():
        assert suite
        per_case = suite.collecting.get(file, 0) / sum(cases for _, _, cases in tests)
        start, owners = done, {}
        for name, seconds, cases in tests:
            seconds += cases * per_case
            owners[name] = owner(done + seconds / 2)
            done += seconds
        slack = min(UNEVEN * share, (done - start) / 2)
        if owner(start + slack) == owner(done - slack):
            files[file] = [owner((start + done) / 2)]
        else:
            files[file] = list(Counter(owners.values()))
            functions |= owners
    return [Shard(index=index, count=count, files=files, functions=functions) for index in range(count)]


class ShardRun(NamedTuple):
    run: CheckRun
    counts: Message | None  # the plugin's last word


def merge(shards: Sequence[ShardRun]) -> CheckRun:
    if not any(shard.counts for shard in shards):
        return shards[0].run  # the plugin was not loaded, so each of them ran every test
    log = "".join(f"[shard {number} of {len(shards)}]\n{run.result.log}" for number, (run, _) in enumerate(shards, 1))
    used = [shard for shard in shards if not _is_empty(shard)] or shards[:1]
    results = [run.result for run, _ in used]
    worst = max(results, key=lambda result: (result.status not in ("passed", "failed"), result.exit_code or 0))
    result = worst.model_copy(
        update={
            "log": log,
            "duration_ms": max(result.duration_ms for result in results),
            "flaky": any(result.flaky for result in results),
        }
    )
    reports = [run.report for run, _ in used if run.report]
    is_whole = all(counts and counts.ran == counts.collected for _, counts in used)
    if not reports:
        if not is_whole and result.status == "passed":
            result = result.model_copy(
                update={"status": "failed", "log": f"{log}\nA shard did not run all its tests.\n"}
            )
        return CheckRun(result=result)
    problems = [report.problem for report in reports]
    if None in problems:
        problems = [problem for problem in problems if problem not in (ALL_SKIPPED, NO_TESTS)]
    report = Report(
        kind=reports[0].kind,
        problem=next(filter(None, problems), None if is_whole else "a shard did not run all its tests"),
        runner=next((report.runner for report in reports if report.runner), None),
        passed=[test for report in reports for test in report.passed],
        skipped=[test for report in reports for test in report.skipped],
        expected_failures=[test for report in reports for test in report.expected_failures],
        failures=[failure for report in reports for failure in report.failures],
    )
    return CheckRun(result=result, report=report)


def _is_empty(shard: ShardRun) -> bool:
    return bool(shard.counts and not shard.counts.collected and shard.run.result.exit_code == _NOTHING_COLLECTED)
