"""Reading, comparing and editing whole trees, at a cost that follows the change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from patchkiln.errors import BadRequest
from patchkiln.git.folder import EMPTY, Folder, is_folder
from patchkiln.git.loose import GitObject, new_object
from patchkiln.git.objects import Objects
from patchkiln.tree import EXECUTABLE, FOLDER, LINK, REGULAR, SUBMODULE, Changes, Entry, File

Differences = dict[str, tuple[Entry | None, Entry | None]]


class CommitTree:
    """The `Tree` of a commit."""

    def __init__(self, objects: Objects, commit: str) -> None:
        self._objects = objects
        self.root = Entry(FOLDER, objects.commit(commit).tree)

    def entry(self, path: str) -> Entry | None:
        entry: Entry | None = self.root
        for name in path.split("/") if path else ():
            entry = children(self._objects, entry).get(name)
        return entry

    def read(self, path: str) -> bytes:
        entry = self.entry(path)
        if entry is None or is_folder(entry):
            raise KeyError(path)
        return read_file(self._objects, entry).data

    def list(self, folder: str) -> Mapping[str, Entry]:
        return children(self._objects, self.entry(folder))


def children(objects: Objects, entry: Entry | None) -> Folder:
    return objects.folder(entry.oid) if entry and is_folder(entry) else EMPTY


def read_file(objects: Objects, entry: Entry) -> File:
    return File(entry.mode, entry.oid.encode() if entry.mode == SUBMODULE else objects.read("blob", entry.oid))


def differences(objects: Objects, old: str, new: str) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    """Every file and folder that differs between two trees, a folder before its contents."""
    stack: list[tuple[str, Entry | None, Entry | None]] = [("", Entry(FOLDER, old), Entry(FOLDER, new))]
    while stack:
        path, before, after = stack.pop()
        if before == after:
            continue
        yield path, before, after
        gone, come = children(objects, before).compare(children(objects, after))
        for name in sorted(gone.keys() | come.keys(), reverse=True):
            stack.append((f"{path}/{name}" if path else name, gone.get(name), come.get(name)))


def compare(objects: Objects, old: str, new: str) -> Differences:
    files: Differences = {}
    for path, *entries in differences(objects, old, new):
        before, after = (None if is_folder(entry) else entry for entry in entries)
        if before or after:
            files[path] = before, after
    return files


def as_changes(objects: Objects, files: Differences) -> Changes:
    return {path: after and read_file(objects, after) for path, (_, after) in files.items()}


def is_storable(path: str) -> bool:
    """The last guard against a tree that harms a checkout. Callers' paths have met stricter rules already."""
    return "\0" not in path and {"", ".", "..", ".git", "git~1"}.isdisjoint(path.lower().split("/"))


def edit_tree(objects: Objects, root: str, changes: Changes) -> list[GitObject]:
    """The objects that make the changed tree, each after those that it names. The last is its root."""
    made: list[GitObject] = []
    edits: defaultdict[str, dict[str, Entry | None]] = defaultdict(dict)
    folders = {"": objects.folder(root)}  # each after its parent

    for path, file in changes.items():
        if not is_storable(path) or (file and file.mode not in (REGULAR, EXECUTABLE, LINK, SUBMODULE)):
            raise BadRequest(f"{path!r} cannot be stored in git")
        parent = ""
        *names, leaf = path.split("/")
        for name in names:
            above, parent = parent, f"{parent}/{name}" if parent else name
            if parent not in folders:
                folders[parent] = children(objects, folders[above].get(name))
        if file is None:
            if not is_folder(folders[parent].get(leaf)):
                edits[parent][leaf] = None
        elif file.mode == SUBMODULE:
            edits[parent][leaf] = Entry(SUBMODULE, file.data.decode())
        else:
            made.append(new_object("blob", file.data, like=root))
            edits[parent][leaf] = Entry(file.mode, made[-1].oid)

    for path in reversed(folders):
        prefix = f"{path}/" if path else ""
        for name, entry in edits[path].items():
            if entry and is_folder(folders[path].get(name)) and prefix + name not in folders:
                raise _both(prefix + name)
        folder = folders[path].edited(edits[path])
        if folder or not path:
            made.append(new_object("tree", folder.to_bytes(), like=root))
            objects.remember_folder(made[-1].oid, folder)
        if path:
            above, _, name = path.rpartition("/")
            standing = edits[above].get(name, folders[above].get(name))
            if standing is None or is_folder(standing):
                edits[above][name] = Entry(FOLDER, made[-1].oid) if folder else None
            elif folder:
                raise _both(path)
    return made


def _both(path: str) -> BadRequest:
    return BadRequest(f"{path!r} would be both a file and a folder")
