"""Files that reach our pytest plugin while its check is running."""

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
        self._is_paused = self._is_sending = False
        self.path = f"{ROOT}/{self._folder}"
        self.sandbox: Sandbox | None = None  # while its checks run

    def set_paused(self, wanted: bool) -> None:
        if wanted != self._is_paused:
            self._is_paused, self._unsent["pause"] = wanted, b"" if wanted else None

    def add_coverage(self, shard: int, data: bytes) -> None:
        # The second file shows that the first is whole.
        self._unsent |= {f"coverage-{shard}": data, f"ended-{shard}": b""}

    def send(self) -> None:
        if self._unsent and not self._is_sending and (sandbox := self.sandbox):
            files = {f"{self._folder}/{name}": data for name, data in self._unsent.items()}
            self._unsent, self._is_sending = {}, True
            tar = archive({path: File(REGULAR, data) for path, data in files.items() if data is not None})
            removed = [path for path, data in files.items() if data is None]
            self._tasks.start(lambda _: sandbox.write_beside(tar, removed), self._sent)

    def _sent(self, error: Exception | None) -> None:
        self._is_sending = False
        if error and self.sandbox:  # the check might wait for ever
            raise error
