"""A tree in memory, and short ways to run a batch on it."""

from collections import defaultdict

from patchkiln.git import scratch
from patchkiln.intake import read_batch
from patchkiln.patch.resolve import resolve
from patchkiln.tree import FOLDER, REGULAR, Entry, File


class MemoryTree:
    def __init__(self, files):
        self.files = {path: as_file(value) for path, value in files.items()}
        self.folders = defaultdict(dict)
        for path, file in self.files.items():
            mode = file.mode
            while path:
                path, _, name = path.rpartition("/")
                self.folders[path][name], mode = Entry(mode, "0" * 40), FOLDER

    def entry(self, path):
        folder, _, name = path.rpartition("/")
        return self.list(folder).get(name)

    def read(self, path):
        return self.files[path].data

    def list(self, folder):
        return self.folders.get(folder, {})

    def after(self, changes):
        return {path: file for path, file in (self.files | changes).items() if file is not None}


def as_file(value):
    if isinstance(value, File):
        return value
    return File(REGULAR, value.encode() if isinstance(value, str) else value)


def run(files, batch, **options):
    return resolve(read_batch(batch), MemoryTree(files), scratch, **options)


def update(path, diff, **more):
    return {"type": "update_file", "path": path, "diff": diff, **more}


def create(path, diff="+new\n"):
    return {"type": "create_file", "path": path, "diff": diff}


def delete(path):
    return {"type": "delete_file", "path": path}


def envelope(*sections):
    return "".join(["*** Begin Patch\n", *sections, "*** End Patch\n"])
