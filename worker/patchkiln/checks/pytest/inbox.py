"""Files that reach our pytest plugin while its check is running."""

from functools import partial

from patchkiln.checks.pytest.orders import FOLDER
from patchkiln.checks.tasks import Tasks
from patchkiln.tree import REGULAR, File
from patchkiln_sandbox.api import ROOT, Sandbox
from patchkiln_sandbox.archive import archive
from patchkiln_sandbox.storage import digest


class Inbox:
    """For one check in the job's own sandbox. All but `sandbox` belongs to the thread that waits on `tasks`."""

    def __init__(self, check: str, tasks: Tasks) -> None:
        self._folder, self._tasks = f"{FOLDER}/inbox-{digest(check)}", tasks
        self._unsent: dict[str, bytes | None] = {}  # None: to be removed
        self._coverage: dict[str, bytes] = {}  # held back until the check asks for it, which most never do
        self._is_paused = self._is_sending = False
        self.is_awaited = False  # the check has run its tests, and waits for another shard's coverage
        self.path = f"{ROOT}/{self._folder}"
        self.sandbox: Sandbox | None = None  # while its checks run

    def set_paused(self, wanted: bool) -> None:
        if wanted != self._is_paused:
            self._is_paused, self._unsent["pause"] = wanted, b"" if wanted else None

    def add_coverage(self, shard: int, data: bytes) -> None:
        # The second file shows that the first is whole.
        self._coverage |= {f"coverage-{shard}": data, f"ended-{shard}": b""}

    def send(self) -> None:
        if self.is_awaited:
            self._unsent, self._coverage = self._unsent | self._coverage, {}
        if self._unsent and not self._is_sending and (sandbox := self.sandbox):
            files = {f"{self._folder}/{name}": data for name, data in self._unsent.items()}
            sent = partial(self._sent, self._unsent)
            self._unsent, self._is_sending = {}, True
            tar = archive({path: File(REGULAR, data) for path, data in files.items() if data is not None})
            removed = [path for path, data in files.items() if data is None]
            self._tasks.start(lambda _: sandbox.write_beside(tar, removed), sent)

    def _sent(self, files: dict[str, bytes | None], error: Exception | None) -> None:
        """Tests can make a write fail, by filling the disk or timing out. That is a fault only if the check waits."""
        self._is_sending = False
        if error and self.sandbox and self.is_awaited and files.keys() - {"pause"}:
            raise error
