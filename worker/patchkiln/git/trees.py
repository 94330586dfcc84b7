"""Reading, comparing and editing whole trees, at a cost that follows the change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from patchkiln.errors import BadRequest
from patchkiln.git.formats import EMPTY, Folder, GitObject, is_folder, new_object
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


def compare(objects: Objects, old: str, new: str) -> Differences:
    """The files that differ between two trees, as they are in each."""
    files: Differences = {}
    for path, before, after in objects.changed_entries(old, new):
        if not is_folder(before or after):
            files[path] = before, after
    return {path: files[path] for path in sorted(files, key=lambda path: path.split("/"))}


def added_objects(objects: Objects, old: str, new: str) -> Iterator[tuple[str, str]]:
    """The kind and id of each object that the tree `new` has where `old` differs. A tree comes before its contents."""
    if old != new:
        yield "tree", new
    for _, _, entry in objects.changed_entries(old, new):
        if entry and entry.mode != SUBMODULE:
            yield "tree" if is_folder(entry) else "blob", entry.oid


def as_changes(objects: Objects, files: Differences) -> Changes:
    return {path: after and read_file(objects, after) for path, (_, after) in files.items()}


def is_storable(path: str) -> bool:
    """Whether git may check the path out. This is a last guard: a patch's paths have met stricter rules already."""
    return "\0" not in path and {"", ".", "..", ".git", "git~1"}.isdisjoint(path.lower().split("/"))


def edit_tree(objects: Objects, root: str, changes: Changes) -> list[GitObject]:
    """The objects that make the changed tree, each after those that it names. The last is its root."""
    made: list[GitObject] = []
    edits: defaultdict[str, dict[str, Entry | None]] = defaultdict(dict)
    folders = {"": objects.folder(root)}  # the folders above the changed files, each after its parent

    # Make the blobs, and note each folder's edits.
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

    # Make the trees from the bottom up. Each new tree is an edit to the folder above, and an empty one is removed.
    for path in reversed(folders):
        prefix = f"{path}/" if path else ""
        for name, entry in edits[path].items():
            if entry and is_folder(folders[path].get(name)) and prefix + name not in folders:
                raise _file_and_folder(prefix + name)
        folder = folders[path].edited(edits[path])
        if folder or not path:
            made.append(new_object("tree", folder.to_bytes(), like=root))
            objects.remember_folder(made[-1].oid, folder)
        if path:
            above, _, name = path.rpartition("/")
            existing = edits[above].get(name, folders[above].get(name))
            if existing is None or is_folder(existing):
                edits[above][name] = Entry(FOLDER, made[-1].oid) if folder else None
            elif folder:
                raise _file_and_folder(path)
    return made


def _file_and_folder(path: str) -> BadRequest:
    return BadRequest(f"{path!r} would be both a file and a folder")
