"""Having a check run only some of its tests.

The runner is told through its variables, since it may be behind `make` or a script. A command that ignores them runs
all its tests, which only costs time.
"""

import json
import re
import shlex

from patchkiln.checks.runner import Planned
from patchkiln.checks.storage import digest
from patchkiln.gate.report import Report
from patchkiln.tree import REGULAR, File
from patchkiln_sandbox.api import ROOT

_MAX_FLAGS = 50_000  # characters; the kernel limits the size of a variable


def picking(planned: Planned, report: Report, tests: list[str]) -> Planned | None:
    """The check, narrowed to these tests of its `report`. None if its runner cannot pick tests."""
    files = {}
    if report.runner == "pytest":
        # --last-failed takes any number of ids, and collects only their files.
        cache = f"picked-{digest(planned.name)}"
        files[f"{cache}/v/cache/lastfailed"] = File(REGULAR, json.dumps(dict.fromkeys(tests, True)).encode())
        variable, flags = "PYTEST_ADDOPTS", f"--last-failed -o cache_dir={ROOT}/{cache}"
    elif report.runner == "go":
        names = {re.split(r"\W", test.rpartition("::")[2])[0] for test in tests}
        variable, flags = "GOFLAGS", f"-run=^({'|'.join(sorted(names))})$"
    else:
        return None
    if len(flags) > _MAX_FLAGS:
        return None
    run = f'export {variable}="${variable} "{shlex.quote(flags)}\n{planned.check.run}'
    return planned._replace(check=planned.check.model_copy(update={"run": run}), extra=tuple(files.items()))
