"""`patchkiln init`: find the language of a project, and write a first `patchkiln.toml` for it."""

from pathlib import Path

from patchkiln.config.policy import POLICY_FILE
from patchkiln.errors import BadRequest
from patchkiln.init import go, node, python, rust
from patchkiln.init.project import Project
from patchkiln.init.proposal import Proposal

_LANGUAGES = (python, rust, go, node)


def propose(folder: Path) -> str:
    """The text of a policy for the project in `folder`. None of the project's code is run."""
    if not folder.is_dir():
        raise BadRequest(f"{folder} is not a folder")
    project = Project(folder)
    proposals: list[Proposal] = [
        language.propose(project) for language in _LANGUAGES if project.find(*language.MARKERS)
    ]
    if not proposals and project.find("*.py"):
        proposals = [python.propose(project)]
    if not proposals:
        raise BadRequest(f"found no Python, Node, Go or Rust project in {folder}: write its {POLICY_FILE} by hand")
    # Many projects keep another language's manifest for their tooling alone.
    chosen = next((proposal for proposal in proposals if "tests" in proposal.checks), proposals[0])
    if "tests" not in chosen.checks:
        chosen.todo.append("no tests were found. Add a [checks.tests] table with a `run` command.")
    return chosen.render()


def write_policy(folder: Path, *, force: bool = False) -> Path:
    path = folder / POLICY_FILE
    if path.is_symlink() or (path.exists() and not force):
        raise BadRequest(f"{path} is a link" if path.is_symlink() else f"{path} exists already; --force replaces it")
    text = propose(folder)
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadRequest(f"cannot write {path}: {error.strerror}") from None
    return path
