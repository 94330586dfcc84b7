"""What a run on a landed commit showed about a suite. It orders and divides the work, and never decides a verdict."""

import functools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, ValidationError

from patchkiln.checks.plan import Planned
from patchkiln.checks.pytest.orders import Orders
from patchkiln.results import Model
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import Sandbox
from patchkiln_sandbox.storage import digest, load, save

MAX_MAP_BYTES = 64 << 20
MOST_RED = 20
STALE = 16  # files that have changed since a map was made
REST = 10  # times as long as the suite takes, between two runs that make its map

Seconds = Annotated[float, Field(ge=0, le=1e6)]


class SuiteMap(Model):
    commit: str = ""
    made_at: float = 0
    root: str = "."  # pytest's rootdir, from the repository's. Tests' ids start there.
    tests: list[tuple[str, Seconds, PositiveInt]] = []  # in their order: each test function, its time and its cases
    collecting: dict[str, Seconds] = {}  # by test file
    # For each file and function of the repository, the tests that enter it: a hexadecimal number with a bit for each.
    functions: dict[str, dict[str, Annotated[str, Field(pattern="^[0-9a-f]+$")]]] = {}

    @functools.cached_property
    def seconds(self) -> float:
        return sum(seconds for _, seconds, _ in self.tests) + sum(self.collecting.values())


class SuiteMaps:
    """The maps of one worker, as files in its data folder. One that could not be made is stored empty."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "suites"

    def path(self, request: CheckRequest, planned: Planned) -> Path:
        return self._folder / digest(request.config.name, request.config.url, planned.check.run, planned.check.cwd)

    def get(self, request: CheckRequest, planned: Planned) -> SuiteMap | None:
        path = self.path(request, planned)
        try:
            return _read(path, path.stat().st_mtime_ns)
        except (FileNotFoundError, ValidationError):
            return None

    def is_due(self, at_tip: CheckRequest, planned: Planned) -> bool:
        found = self.get(at_tip, planned)
        if found is None or not at_tip.repository.has(found.commit):
            return True
        return time.time() - found.made_at > REST * found.seconds and len(at_tip.since(found.commit)) > STALE

    def making(self, planned: Planned, *, unhurried: bool) -> Planned:
        """The check, with orders to make its map as it runs."""
        orders = Orders(map_file=f"/tmp/map-{digest(planned.name)}.json", unhurried=unhurried)
        return planned._replace(orders=orders)

    def collect(self, request: CheckRequest, planned: Iterable[Planned], sandbox: Sandbox) -> None:
        """Store the maps that these checks have made."""
        for one in planned:
            if one.orders and (file := one.orders.map_file):
                _, data = sandbox.read([file], MAX_MAP_BYTES).get(file, (0, b""))
                try:
                    found = SuiteMap.model_validate_json(data)
                except ValidationError:
                    if not one.orders.unhurried:
                        continue
                    found = SuiteMap()
                self.store(request, one, found)

    def store(self, request: CheckRequest, planned: Planned, found: SuiteMap) -> None:
        save(self.path(request, planned), found.model_dump() | {"commit": request.candidate, "made_at": time.time()})


@functools.lru_cache(maxsize=8)
def _read(path: Path, _version: int) -> SuiteMap:
    return SuiteMap.model_validate(load(path))


def last_red(request: CheckRequest, planned: Planned) -> list[str]:
    """The test functions that the check last failed for a batch on this parent."""
    data = request.cache.get(_red_key(request, planned)) if request.cache is not None else None
    return data.decode(errors="replace").split("\n") if data else []


def note_red(request: CheckRequest, planned: Planned, functions: Iterable[str]) -> None:
    if request.cache is not None and (names := list(dict.fromkeys(functions))[:MOST_RED]):
        request.cache.put(_red_key(request, planned), "\n".join(names).encode(errors="replace"))


def _red_key(request: CheckRequest, planned: Planned) -> str:
    return digest("red", request.parent, planned.name)
