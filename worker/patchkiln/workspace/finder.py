"""Finding files in a commit without searching it whole each time: the last answer is updated from the diff."""

import os
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from patchkiln.config.paths import matcher, with_includes
from patchkiln.errors import Fault
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, SUBMODULE, Entry
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.storage import digest, load, save

SAVE_AFTER = 200  # files of difference, so that a new process starts from a recent answer


class _Answer(NamedTuple):
    commit: str
    paths: frozenset[str]
    unsaved: int = 0


class Finder:
    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "found"
        self._answers: dict[str, _Answer] = {}

    def setup_files(self, request: CheckRequest) -> list[str]:
        """The files that `setup_files` names, and those that requirements files among them include."""
        files, tree = self.matching(request, request.policy.setup_files), request.repository.tree(request.candidate)

        def read(path: str) -> bytes | None:
            entry = tree.entry(path)
            return tree.read(path) if entry and entry.mode in (REGULAR, EXECUTABLE) else None

        return sorted({*files, *with_includes([path for path in files if path.endswith((".txt", ".in"))], read)})

    def changed_setup_files(self, request: CheckRequest) -> list[str]:
        named, known = matcher(request.policy.setup_files), set(self.setup_files(request))
        if known and not all(new for _, new in request.differences.values()):  # it may delete one that is included
            known.update(self.setup_files(request.of_parent()))
        return [path for path in request.differences if path in known or named(path)]

    def matching(self, request: CheckRequest, patterns: list[str]) -> list[str]:
        """The files of the candidate that the patterns name."""
        if not patterns:
            return []
        matches = matcher(patterns)
        return self._listed(request, patterns, lambda path, _: matches(path))

    def links(self, request: CheckRequest) -> list[str]:
        """The symbolic links of the candidate."""
        return self._listed(request, LINK, lambda _, mode: mode == LINK)

    def holding(self, request: CheckRequest, text: str) -> list[str]:
        """The files of the candidate that hold the text."""
        repository = request.repository

        def search(commit: str) -> Iterable[str]:
            with repository.git_process("grep", "-lzF", "-e", text, commit, stdout=subprocess.PIPE) as grep:
                listing = os.fsdecode(grep.communicate()[0])
            if grep.returncode not in (0, 1):  # 1: nothing holds it
                raise Fault(f"git grep exited with status {grep.returncode}")
            return [name.removeprefix(f"{commit}:") for name in listing.split("\0")[:-1]]

        return self._find(request, text, search, lambda _, entry: text.encode() in repository.blob(entry.oid))

    def _listed(self, request: CheckRequest, question: object, fits: Callable[[str, int], bool]) -> list[str]:
        """The files that fit by their path and mode."""

        def search(commit: str) -> Iterable[str]:
            listing = os.fsdecode(request.repository.git("ls-tree", "-rz", commit)).split("\0")[:-1]
            modes = ((line.partition("\t")[2], int(line[:6], 8)) for line in listing)
            return (path for path, mode in modes if mode != SUBMODULE and fits(path, mode))

        return self._find(request, question, search, lambda path, entry: fits(path, entry.mode))

    def _find(
        self,
        request: CheckRequest,
        question: object,
        search: Callable[[str], Iterable[str]],
        fits: Callable[[str, Entry], bool],
    ) -> list[str]:
        def carry(answer: _Answer, commit: str) -> _Answer:
            differences = request.repository.compare(answer.commit, commit) if commit != answer.commit else {}
            found = {p for p, (_, new) in differences.items() if new and new.mode != SUBMODULE and fits(p, new)}
            return _Answer(commit, answer.paths.difference(differences) | found, answer.unsaved + len(differences))

        key = digest(request.config.url, question)
        note = self._folder / f"{key}.json"
        answer = self._answers.get(key)
        if answer is None and (saved := load(note)):
            answer = _Answer(saved[0], frozenset(saved[1]))
        if answer is None or not request.repository.has(answer.commit):
            answer = _Answer(request.tip, frozenset(search(request.tip)), SAVE_AFTER)
        answer = carry(answer, request.tip)
        if answer.unsaved >= SAVE_AFTER:
            save(note, [answer.commit, answer.paths])
            answer = answer._replace(unsaved=0)
        self._answers[key] = answer
        return sorted(carry(answer, request.candidate).paths)
