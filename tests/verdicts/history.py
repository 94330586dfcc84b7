"""A project's sequence of batches, each with the truth about it.

It depends only on the seed and the truth, never on Patchkiln's answers. So the stored truth serves every later run,
whichever version of Patchkiln is tested.
"""

import random
from dataclasses import dataclass

from tests.verdicts import edits
from tests.verdicts.projects import added_files, release_files
from tests.verdicts.truth import Truth, lost_tests, regressions


@dataclass
class Step:
    kind: str
    batch: edits.Batch
    parent: dict[str, bytes]
    candidate: dict[str, bytes]
    regressions: list[str]  # empty for a good batch
    removed_tests: list[str]  # by the project's authors, in a release


class History:
    def __init__(self, project, seed, cache):
        self.project, self.random = project, random.Random(f"{seed} {project.name}")
        self.releases = {version: release_files(project, version, cache / "downloads") for version in project.releases}
        self.latest_release = self.releases[project.releases[-1]]
        self.truth = Truth(project, self.releases.values(), cache)
        self.first_files = self.files = self.releases[project.releases[0]] | added_files(project)
        self.first_tag = self.tag = f"v{project.releases[0]}"

        assert not self.outcome.broken, f"{project.name}: {self.outcome.broken}"
        assert bool(self.outcome.having("failed")) == project.red
        assert {linter for linter, _, _ in self.outcome.findings} == set(project.linters)
        generators = [edits.releases, *self.random.sample(edits.GENERATORS, len(edits.GENERATORS))]
        self.steps = [self._step(generator.__name__, batch) for generator in generators for batch in generator(self)]

    @property
    def outcome(self):
        return self.truth.of(self.files, self.tag)

    def text(self, path):
        return self.files[path].decode()

    def replacing(self, path, old, new):
        assert old in self.text(path), f"{self.project.name}: {path} has no {old!r}"
        return {path: self.text(path).replace(old, new)}

    def _step(self, kind, batch):
        name = f"{self.project.name}: {batch.title}"
        self.tag = batch.tag or self.tag
        changes = {path: data.encode() if isinstance(data, str) else data for path, data in batch.changes.items()}
        files = {path: data for path, data in (self.files | changes).items() if data is not None}
        assert files != self.files, f"{name}: it changes nothing"

        parent, candidate = self.outcome, self.truth.of(files, self.tag)
        worse = regressions(parent, candidate, batch.renamed)
        lost = [] if candidate.broken else lost_tests(parent, candidate, batch.renamed)
        if not batch.released:
            worse, lost = worse + [f"{test} no longer runs" for test in lost], []
        assert batch.meant in (edits.EITHER, edits.BAD if worse else edits.GOOD), f"{name}: not {batch.meant}: {worse}"

        step = Step(kind, batch, self.files, files, worse, lost)
        if not worse:
            self.files = files
        return step
