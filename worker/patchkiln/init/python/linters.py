"""The linters and the formatter that a Python project uses."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from pathlib import PurePosixPath

from patchkiln.config.policy import Check
from patchkiln.helpers import ON_CHANGED
from patchkiln.helpers.python.environment import MYPY_TARGETS
from patchkiln.helpers.python.files import table
from patchkiln.helpers.python.layout import code_paths
from patchkiln.helpers.python.manifest import Manifest
from patchkiln.helpers.python.tools import Hook, Tool, find_tool
from patchkiln.init.project import Project
from patchkiln.init.proposal import REPORT, Proposal
from patchkiln.init.python.habits import Habits

_MODULES = ["*.py", "*.pyi"]
# Earlier releases do not start on today's Python or with today's versions of their own dependencies.
_OLDEST = {"black": (22, 3), "flake8": (5,), "ruff": (0, 1)}
_FIRST_RUFF_WITH_SARIF = (0, 2)
_BLACK_OPTIONS = re.compile(r"(?<!\S)(?:(?:-l|--line-length)[ =]?\d+|-[SC]|--skip-[a-z-]+|--preview)(?!\S)")


class Linters:
    """Adds them to a proposal. `tools` then holds what `setup` must install."""

    def __init__(
        self, project: Project, manifest: Manifest, habits: Habits, declared: set[str], pins: list[str]
    ) -> None:
        self._project, self._manifest, self._habits = project, manifest, habits
        self._declared, self._pins = declared, pins
        self.tools: dict[str, Tool] = {}

    def add_to(self, policy: Proposal) -> None:
        self._add_linter(policy)
        self._add_mypy(policy)
        self._add_formatter(policy)

    def _add_linter(self, policy: Proposal) -> None:
        project = self._project
        has_settings = self._settings("ruff") or project.upwards("ruff.toml", ".ruff.toml")
        is_used = has_settings or "ruff" in self._declared or self._hook("ruff", "ruff-check")
        flake8_settings = "".join(map(project.text, (".flake8", "setup.cfg", "tox.ini")))
        if is_used and self._use("ruff", policy):
            if () < self.tools["ruff"].version < _FIRST_RUFF_WITH_SARIF:
                policy.checks["lint"] = Check(run="ruff check --no-fix .", report="log")
            else:
                run = f"ruff check --no-fix --output-format sarif -o {REPORT} ."
                policy.checks["lint"] = Check(run=run, report="sarif")
        elif (
            "[flake8]" in flake8_settings
            and (self._hook("flake8") or self._runs(r"flake8\b"))
            and self._use("flake8", policy)
        ):
            # It takes seconds over a whole project, and judges each file on its own.
            paths = ["*.py", *self._left_out(self._hook("flake8"))]
            policy.checks["lint"] = Check(run=f"{ON_CHANGED} flake8", report="log", paths=paths)

    def _add_mypy(self, policy: Proposal) -> None:
        project, settings = self._project, self._manifest.tool("mypy")
        ini = "".join(map(project.text, ("mypy.ini", ".mypy.ini", "setup.cfg"))).partition("[mypy]")[2]
        if "mypy" not in self._declared or not (settings or ini) or not self._use("mypy", policy):
            return
        keys = {*settings, *re.findall(r"^(\w+) *=", ini.split("\n[")[0], re.M)}
        if keys & {"files", "packages", "modules"}:
            targets = ""
        elif self._manifest.workspace is self._manifest:
            targets = f" @$PATCHKILN_ENV/{MYPY_TARGETS}"
        else:  # the members of a workspace share one environment, and so that file
            targets = " " + shlex.join(code_paths(project.folder) or ["."])
        if project.find(*_MODULES):
            policy.checks["types"] = Check(run=f"mypy --no-pretty{targets}", report="log")

    def _add_formatter(self, policy: Proposal) -> None:
        """Only one that the project enforces, or a batch would bring changes to lines that it never touched."""
        ruff_hook, black_hook = self._hook("ruff-format"), self._hook("black", "black-jupyter")
        black_run = self._runs(r"black[)}]? .*--(?:check|diff)\b.*")
        black = self._settings("black")
        if (ruff_hook or self._runs(r"ruff[)}]? format .*--(?:check|diff)\b")) and self._use("ruff", policy):
            policy.fix = [f"{ON_CHANGED} ruff format --force-exclude"]
            policy.fix_when = _MODULES + self._left_out(ruff_hook)
        elif (black_hook or black_run) and self._use("black", policy):
            options = _BLACK_OPTIONS.findall(" ".join(black_hook.arguments) if black_hook else black_run)
            policy.fix = [" ".join([ON_CHANGED, "black", "-q", *options])]
            # black formats a file that it is given by name, even if these exclude it.
            excluded = [str(black[key]) for key in ("exclude", "extend-exclude", "extend_exclude") if key in black]
            policy.fix_when = _MODULES + self._left_out(black_hook, excluded)

    def _use(self, name: str, policy: Proposal) -> bool:
        tool = find_tool(name, self._manifest, self._pins)
        if () < tool.version < _OLDEST.get(name, ()):
            policy.todo.append(f"{tool.requirement} is too old to run here, so it is left out. Pin a later release.")
            return False
        self.tools[name] = tool
        return True

    def _settings(self, tool: str) -> dict[str, object]:
        """ruff and black look for theirs in the folders above as well."""
        paths = ["../" * up + "pyproject.toml" for up in range(len(PurePosixPath(self._project.path).parts) + 1)]
        return next(filter(None, (table(self._project.toml(path), "tool", tool) for path in paths)), {})

    def _hook(self, *ids: str) -> Hook | None:
        return next((hook for hook in self._habits.hooks if hook.id in ids), None)

    def _runs(self, command: str) -> str:
        found = re.search(rf"^(?!.*\binstall\b).*?(?<![\w.\[-])({command})", self._habits.commands, re.M)
        return found[1] if found else ""

    def _left_out(self, hook: Hook | None, excluded: Iterable[str] = ()) -> list[str]:
        """Patterns for the modules that a hook's regular expressions, or black's, leave out."""

        def search(pattern: str, path: str) -> bool:
            try:
                return bool(re.search(pattern, path, re.VERBOSE if "\n" in pattern.strip() else 0))
            except re.error:  # the tool itself will say so
                return False

        def is_left_out(path: str) -> bool:
            whole = self._project.from_root(path)
            if hook and (
                not all(search(one, whole) for one in hook.files) or any(search(one, whole) for one in hook.excluded)
            ):
                return True
            return any(search(pattern.strip(), f"/{path}") for pattern in excluded)

        modules = self._project.find(*_MODULES)
        return _as_patterns(list(filter(is_left_out, modules)), modules)


def _as_patterns(paths: list[str], among: list[str]) -> list[str]:
    """Exceptions for these paths, by the highest folders that hold none of the others."""

    def steps(path: str) -> list[str]:
        return list(accumulate(re.findall(r"[^/]+/?", path)))

    others = Counter(step for path in set(among) - set(paths) for step in steps(path))
    highest = {next(step for step in steps(path) if not others[step]) for path in paths}
    return ["!/" + re.sub(r"[*?\[]", r"[\g<0>]", step) for step in sorted(highest)]
