"""Which failures of a pytest check that is still running are certain to count against the batch.

The check itself runs every test in its usual order, and only that can pass a batch. Beside it, in a sandbox of its
own, a *scout* runs the tests that the batch can affect. A test may fail there for lack of its neighbours, so its
failure counts only if the parent passes it in the same company, and only until the check itself passes it.
"""

from dataclasses import dataclass, field

from patchkiln.checks.pytest.orders import Message, Sample, file_of, function_of
from patchkiln.checks.pytest.selection import Selection
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.diff import BatchDiff

MOST_KEPT = 200
ENOUGH = 10  # failed test functions, which is all that a summary shows


@dataclass
class Replay:
    """One run of some tests on the parent."""

    sample: Sample
    passed: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    is_complete: bool = False
    is_running: bool = True

    def hear(self, message: Message) -> None:
        if message.kind == "done":
            self.is_complete, self.is_running = True, False
        elif message.kind in ("passed", "failed"):
            (self.passed if message.kind == "passed" else self.failed).add(message.id)

    def end(self) -> None:
        self.is_running = False


class Failures:
    """`baseline` is the parent's run, if the gate excuses what failed there."""

    def __init__(self, diff: BatchDiff, baseline: CheckRun | None, *, baseline_is_fresh: bool) -> None:
        self._diff = diff
        report = baseline.report if baseline else None
        self._can_be_excused = report is not None
        # Going by the last name alone is safe even where the report spells ids differently, or the file has moved.
        self._old = {_name(failure.id) for failure in report.failures} if report else set()
        self._just_passed = set(report.passed if report and baseline_is_fresh else ())
        self.selection: Selection | None = None  # None: there is no scout
        self._is_scouting = False
        self._round = -1
        self._in_order: dict[str, Message] = {}  # the check's own failures
        self._scouted: dict[str, Message] = {}
        self._files_done: set[str] = set()
        self._scouts_replay: Replay | None = None
        self._replays: list[Replay] = []
        self._asked: set[str] = set()  # the functions that have had a replay of their own

    def from_check(self, message: Message) -> bool:
        """Returns whether it tells of a failure that the caller should hear of."""
        if message.kind == "file_done":
            self._files_done.add(message.id)
        return self._note(self._in_order, message)

    def from_scout(self, message: Message) -> bool:
        return self._note(self._scouted, message)

    def next_round(self) -> Sample | None:
        """What the scout is to run now. There is no further round once a failure has been confirmed, or may yet be."""
        if not self.selection or self._is_scouting or self._is_replaying or self.are_certain:
            return None
        if self._round + 1 == len(self.selection.rounds) or self._is_replay_due:
            return None
        self._round, self._is_scouting, self._scouts_replay = self._round + 1, True, None
        self._scouted = {test: one for test, one in self._scouted.items() if not self._parent_can_tell(test)}
        return self.selection.rounds[self._round]

    def end_round(self) -> None:
        self._is_scouting = False

    def next_replay(self) -> Replay | None:
        """What to run on the parent now, if anything."""
        if self.selection and self._is_replay_due:
            self._scouts_replay = Replay(self.selection.rounds[self._round])
            self._replays.append(self._scouts_replay)
            return self._scouts_replay
        if not self._in_order or self._is_replaying or self.are_certain:
            return None
        if unasked := set(map(function_of, self._in_order)) - self._asked:
            self._asked |= unasked
            self._replays.append(Replay(dict.fromkeys(sorted(unasked), 1)))
            return self._replays[-1]
        return None

    @property
    def are_certain(self) -> bool:
        return bool(self._confirmed) or any(map(self._is_new, self._in_order))

    @property
    def counted(self) -> list[Message]:
        """The failures to report if the check is stopped now."""
        red = {test for replay in self._replays for test in replay.failed}
        in_order = (message for test, message in self._in_order.items() if test not in red or self._is_new(test))
        return [*(self._scouted[test] for test in self._confirmed), *in_order]

    @property
    def uncounted(self) -> list[Message]:
        """The scout's failures that neither the parent nor the check has explained."""
        confirmed = set(self._confirmed)
        return [self._scouted[test] for test in self._suspects if test not in confirmed]

    @property
    def have_told_enough(self) -> bool:
        """Whether waiting for the rest of the tests is unlikely to show more."""
        if len({function_of(message.id) for message in self.counted}) >= ENOUGH:
            return True
        unsettled = (self._is_replaying or not self._parent_can_tell(one.id) for one in self.uncounted)
        return self.selection is not None and not self._is_scouting and not any(unsettled)

    @property
    def check_can_pause(self) -> bool:
        """Whether the scout's failures are likely to settle the matter, so that the check only takes CPU from them."""
        suspects = self._suspects
        return bool(suspects) and all(map(self._parent_can_tell, suspects)) and (self._is_replaying or self.are_certain)

    @property
    def scouted_enough(self) -> bool:
        return len(set(map(function_of, self._confirmed))) >= ENOUGH

    @property
    def await_parent(self) -> bool:
        """Whether a replay is about to show what the parent would otherwise have to run again for."""
        return self._is_replaying and not self._in_order.keys() <= self.pass_on_parent

    @property
    def pass_on_parent(self) -> set[str]:
        return {test for replay in self._replays for test in replay.passed}

    @property
    def _is_replaying(self) -> bool:
        return any(replay.is_running for replay in self._replays)

    @property
    def _is_replay_due(self) -> bool:
        return not self._scouts_replay and any(map(self._parent_can_tell, self._suspects))

    @property
    def _suspects(self) -> list[str]:
        return [test for test in self._scouted if test not in self._in_order and file_of(test) not in self._files_done]

    @property
    def _confirmed(self) -> list[str]:
        passed = self._scouts_replay.passed if self._scouts_replay else ()
        return [test for test in self._suspects if test in passed and self._parent_can_tell(test)]

    def _parent_can_tell(self, test: str) -> bool:
        return self.selection is not None and function_of(test) not in self.selection.changed

    def _is_new(self, test: str) -> bool:
        """Whether the parent does not fail this test as the check has. Its remembered run may be out of date."""
        if not self._can_be_excused or test in self._just_passed or any(test in one.passed for one in self._replays):
            return True
        function = function_of(test)
        for replay in self._replays:
            if (
                replay.is_complete
                and replay.sample.get(function) == 1
                and function not in map(function_of, replay.failed)
            ):
                # A test that the parent lacks may be one of its own under another name.
                lost = {word for word, change in self._diff.word_changes.items() if change < 0}
                tests = {word for word in lost if word.lower().startswith("test")}
                tests |= lost & {name.rpartition(".")[2] for name in self._old}
                return function in map(function_of, replay.passed) or not tests
        return False

    def _note(self, failures: dict[str, Message], message: Message) -> bool:
        if message.kind != "failed" or _name(message.id) in self._old or len(failures) >= MOST_KEPT:
            return False
        is_news = message.id not in self._in_order and message.id not in self._scouted
        failures.setdefault(message.id, message)
        return is_news


def _name(test: str) -> str:
    return function_of(test).rpartition("::")[2]
