"""A project in a user's hands: a git repository, and the command line."""

import json
import shutil
import subprocess

from tests.cluster import PATCHKILN
from tests.patch.v4a_writer import write_batch
from tests.support import git


class Checkout:
    def __init__(self, source, folder, config):
        """A repository of the source's files, and of the policy that `patchkiln init` writes for them."""
        self.folder, self.config = shutil.copytree(source, folder, symlinks=True), config
        git(folder, "init", "-q", "-b", "main")
        git(folder, "add", "--force", ".")
        subprocess.run([*PATCHKILN, "init", folder], check=True, capture_output=True)
        self.commit({})

    def text(self, path):
        return (self.folder / path).read_text()

    def replacing(self, path, old, new):
        assert old in self.text(path)
        return {path: self.text(path).replace(old, new, 1)}

    def appending(self, path, text):
        return {path: self.text(path) + text}

    def commit(self, files):
        for path, text in files.items():
            (self.folder / path).write_text(text)
        git(self.folder, "add", ".")
        git(self.folder, "commit", "-qm", "Change files")

    def configure(self, *lines):
        """Add top-level keys to the policy."""
        self.commit(self.replacing("patchkiln.toml", "image =", "\n".join([*lines, "image ="])))

    def doctor(self):
        command = [*PATCHKILN, "doctor", self.folder, "--config", self.config]
        return subprocess.run(command, capture_output=True, text=True)

    def run(self, operations, *options):
        command = [*PATCHKILN, "run", self.folder, "--branch=main", "--json", "--config", self.config, *options]
        done = subprocess.run(command, input=json.dumps(operations), capture_output=True, text=True)
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        print(result["outputs"][0]["output"])
        return result

    def send(self, files, *options):
        old = {path: (self.folder / path).read_bytes() for path in files if (self.folder / path).exists()}
        new = {path: text.encode() for path, text in files.items() if text is not None}
        return self.run(write_batch(old, new), *options)

    def lands(self, files):
        result = self.send(files)
        assert result["status"] == "committed", result["summary"]
        assert git(self.folder, "rev-parse", "main") == result["commit"]
        assert git(self.folder, "status", "--porcelain") == ""
        return result

    def refuses(self, files, *words, reason="checks_failed"):
        """The model is told these words, and nothing moves. With no `reason`, the job ends as an error."""
        branches = git(self.folder, "for-each-ref")
        result = self.send(files)
        assert (result["status"], result["reason"]) == ("rejected" if reason else "error", reason), result["summary"]
        assert [word for word in words if word not in result["outputs"][0]["output"]] == []
        assert (git(self.folder, "for-each-ref"), git(self.folder, "status", "--porcelain")) == (branches, "")
        return result
