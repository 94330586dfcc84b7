"""Splitting a suite into shards, and making one run of theirs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from patchkiln.checks.pytest.maps import SuiteMap
from patchkiln.checks.pytest.orders import Message, Shard, file_of
from patchkiln.config.policy import MAX_SHARDS, Check
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.report import ALL_SKIPPED, NO_TESTS, Report

SHORTEST = 1.5  # seconds of work, below which "auto" makes no further shard
UNEVEN = 0.03  # of a shard's time: what may be lost to keep tests with their neighbours
MOST_MOVES = 4  # for each shard
_NOTHING_COLLECTED = 5  # pytest's exit status


def most_shards(check: Check, suite: SuiteMap | None) -> int:
    if check.shards != "auto":
        return check.shards
    return max(min(int(suite.seconds / SHORTEST), MAX_SHARDS), 1) if suite else 1


@dataclass
class _Piece:
    """Tests that stay together: a whole file, or one function of a file that several shards share."""

    file: str
    function: str | None
    seconds: float
    shard: int


def split(suite: SuiteMap | None, count: int) -> list[Shard]:
    pieces = list(_stretches(suite, count)) if suite else []
    _even_out(pieces, count)
    owners: dict[str, dict[int, None]] = defaultdict(dict)
    for piece in pieces:
        owners[piece.file][piece.shard] = None
    files = {file: list(shards) for file, shards in owners.items()}
    functions = {piece.function: piece.shard for piece in pieces if piece.function}
    return [Shard(index=index, count=count, files=files, functions=functions) for index in range(count)]


def _stretches(suite: SuiteMap, count: int) -> Iterator[_Piece]:
    """Give each shard a stretch of the suite in its usual order, so that most tests keep their neighbours."""
    by_file: dict[str, list[tuple[str, float, int]]] = defaultdict(list)
    for test in suite.tests:
        by_file[file_of(test[0])].append(test)
    share, done = suite.seconds / count or 1, 0.0

    def owner(at: float) -> int:
        return min(int(at / share), count - 1)

    for file, tests in by_file.items():
        per_case = suite.collecting.get(file, 0) / sum(cases for _, _, cases in tests)
        start, functions = done, []
        for name, seconds, cases in tests:
            seconds += cases * per_case
            functions.append(_Piece(file, name, seconds, owner(done + seconds / 2)))
            done += seconds
        slack = min(UNEVEN * share, (done - start) / 2)
        if owner(start + slack) == owner(done - slack):
            yield _Piece(file, None, done - start, owner((start + done) / 2))
        else:
            yield from functions


def _even_out(pieces: list[_Piece], count: int) -> None:
    """A stretch cannot end inside a slow test function. Make up for that by moving a few pieces to another shard."""
    loads = [sum(piece.seconds for piece in pieces if piece.shard == shard) for shard in range(count)]
    least_gain = UNEVEN * sum(loads) / count
    for _ in range(MOST_MOVES * count):
        fullest, emptiest = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[fullest] - loads[emptiest]
        gains = ((min(one.seconds, gap - one.seconds), one) for one in pieces if one.shard == fullest)
        gain, piece = max(gains, key=itemgetter(0), default=(0, None))
        if not piece or gain <= least_gain:
            return
        piece.shard = emptiest
        loads[fullest] -= piece.seconds
        loads[emptiest] += piece.seconds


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
