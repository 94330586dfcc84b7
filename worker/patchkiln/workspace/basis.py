"""The commit that a job's snapshots are made of."""

from dataclasses import replace
from typing import NamedTuple

from patchkiln.git.commit import COMMITTER, Candidate, Signature
from patchkiln.git.trees import as_changes
from patchkiln.workspace.environment import Environment
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.request import CheckRequest


class Basis(NamedTuple):
    """The tip or, if the batch changes setup files, the tip with those changes alone.

    The setup files are part of the environment's key, so every job that such a snapshot serves has the same ones.
    """

    request: CheckRequest  # with the commit as its tip, its parent and its candidate
    environment: Environment
    landed: str  # the tip

    @property
    def commit(self) -> str:
        return self.request.candidate


def basis_of(request: CheckRequest, environment: Environment, finder: Finder) -> Basis:
    repository, at_tip = request.repository, request.of_tip()
    if environment.spec.layers and (differences := request.since(request.tip)):
        # A file that has only stopped being a setup file is not in the key, so it stays as the tip has it.
        deleted = [path for path in finder.setup_files(at_tip) if path in differences and not differences[path][1]]
        files = sorted(differences.keys() & {*environment.files, *deleted})
        if changes := as_changes(repository.objects, {path: differences[path] for path in files}):
            signature = Signature(*COMMITTER, repository.time(request.tip))
            commit = repository.write(Candidate(request.tip, changes, "Change the setup files", signature, signature))
            return Basis(replace(request, tip=commit).of_tip(), environment, request.tip)
    return Basis(at_tip, environment, request.tip)
