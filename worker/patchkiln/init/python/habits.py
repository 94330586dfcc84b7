"""How a project's own CI, task runners and pre-commit hooks install, lint and test it."""

import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from patchkiln.helpers.python.files import ProjectError, as_list, parse_yaml, table
from patchkiln.helpers.python.tools import Hook, read_hooks
from patchkiln.init.project import Project

_TASK_FILES = ("/Makefile", "/[Jj]ustfile", "/noxfile.py", "/tox.ini", "/tox.toml", "/Taskfile.y*ml", "/tasks.py")
_SCRIPTS = ("/scripts/*", "/*.sh", "/.gitlab-ci.yml", "/.circleci/config.yml", "!*.py", "!/scripts/*/")
_RUNS_TESTS = re.compile(
    r"^(?!.*\b(?:install|add|echo|cd|cp|rm|mkdir|npm|yarn|pnpm|cargo|go|docker)\b)"
    r"(?!.*\b(?:ruff|flake8|black|isort|mypy|pylint|pyright|bandit|lint|docs|typing|pre-commit)\b).*"
    r"(?:\b(?:pytest|py\.test|tox|nox|unittest|coverage run|run_?tests)\b|[ /:](?:tests?|cov)(?:\.sh)?(?: |$))",
    re.M,
)


class Job(NamedTuple):
    """A job of GitHub Actions that runs tests."""

    text: str  # all of it
    commands: str  # of the steps that have no condition
    env: dict[str, str]
    services: dict[str, dict[str, Any]]
    pythons: set[int]  # minor versions


class Habits:
    def __init__(self, project: Project) -> None:
        self._project = project

    @cached_property
    def hooks(self) -> list[Hook]:
        return read_hooks(self._project.folder)

    @cached_property
    def commands(self) -> str:
        """Every command that it may run, with no comments."""
        project = self._project
        texts = [project.text(path) for path in project.find(*_TASK_FILES, *_SCRIPTS)]
        texts += [str(step.get("run", "")) for _, job in self._jobs for step in map(table, as_list(job.get("steps")))]
        tools = table(project.toml("pyproject.toml"), "tool")
        texts += [
            json.dumps(tools.get(name), indent=0, default=str) for name in ("poe", "pdm", "hatch", "tox", "taskipy")
        ]
        text = re.sub(r"(?m)(^|\s)#.*", "", "\n".join(texts)).replace("\\\n", " ")
        return re.sub(r"""["'],\s*["']""", " ", text)  # nox and tox.toml give a command as a list of words

    @cached_property
    def test_jobs(self) -> list[Job]:
        """Those with the fewest services come first."""
        jobs = [_read_job(workflow, job) for workflow, job in self._jobs]
        # Of a repository's workflows, only those that name a subfolder are about the project there.
        mine = [job for job in jobs if job and (self._project.path == "." or self._project.path in job.text)]
        return sorted(mine, key=lambda job: len(job.services))

    @cached_property
    def _jobs(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        root, jobs = self._project.root, []
        for path in root.find("/.github/workflows/*.y*ml", "/.forgejo/workflows/*.y*ml", "/.gitea/workflows/*.y*ml"):
            try:
                workflow = table(parse_yaml(root.text(path), path))
            except ProjectError:  # CI does not run it either
                continue
            jobs += [(workflow, table(job)) for job in table(workflow, "jobs").values()]
        return jobs


def _read_job(workflow: dict[str, Any], job: dict[str, Any]) -> Job | None:
    steps = [step for step in map(table, as_list(job.get("steps"))) if "run" in step]
    testing = [step for step in steps if _RUNS_TESTS.search(str(step["run"]))]
    if not testing:
        return None
    given = (
        table(workflow, "env") | table(job, "env") | {k: v for step in testing for k, v in table(step, "env").items()}
    )
    text = "\n".join(f"{key}: {value}" for key, value in _leaves(job | {"env": given}))
    named = re.findall(r"(?mi)^(?:py|pyver\w*|.*python.*?): (?:py(?:thon)?)?3\.(\d+)", text)
    return Job(
        text,
        "\n".join(str(step["run"]) for step in steps if "if" not in step or "cache-hit" in str(step["if"])).replace(
            "\\\n", " "
        ),
        {name: value for name, value in given.items() if isinstance(value, str) and "$" not in value},
        {name: table(service) for name, service in table(job, "services").items()},
        set(map(int, named + re.findall(r"(?m)^(?:image|container): python:3\.(\d+)", text))),
    )


def _leaves(job: dict[str, Any]) -> list[tuple[str, str]]:
    """Each string with the key that it stands under. What a YAML alias repeats is given once."""
    leaves, seen = [], set()
    waiting: list[tuple[str, Any]] = [("", job)]
    for key, value in waiting:
        if isinstance(value, str):
            leaves.append((key, value))
        elif id(value) not in seen and key != "exclude":
            seen.add(id(value))
            waiting += value.items() if isinstance(value, dict) else [(key, item) for item in as_list(value)]
    return leaves
