"""Which paths a patch may name."""

import re
from collections.abc import Iterable
from itertools import takewhile

from patchkiln.patch.errors import PatchError, quote
from patchkiln.tree import FOLDER, Tree

MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_HFS_IGNORABLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
# Windows also splits at a backslash, drops trailing dots and spaces, and reads `name:stream` as `name`.
_GIT_FOLDER = re.compile(r"(?:^|[/\\])(?:\.git|git~1)[. ]*(?:$|[/\\:])", re.IGNORECASE)
_CLIMBS = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\])")


class PathCleaner:
    """Turns the paths that a model sends into the repository's. An absolute one must be below one of the `roots`."""

    def __init__(self, tree: Tree, roots: Iterable[str] = ()) -> None:
        self._tree = tree
        self._roots = list(roots)

    def file(self, path: str) -> str:
        relative = self.below_root(path)
        if relative is None:
            raise self._outside(path)
        return clean_path(relative or ("." if path else ""))

    def file_or_folder(self, path: str) -> str:
        """The repository's top folder is "" here."""
        relative = self.below_root(path)
        if path == "/" or (relative is not None and set(relative.split("/")) <= {"", "."}):
            return ""
        if relative is None:
            raise self._outside(path, otherwise=".")
        return self.file(path.rstrip("/\\").removesuffix("/."))

    def below_root(self, path: str) -> str | None:
        """A relative path as it is, an absolute one without its root, and None for one that is below no root."""
        if any(map(_is_windows, self._roots)) and not path.startswith("/"):
            path = path.replace("\\", "/")
        if not _ABSOLUTE.match(path):
            return path
        for root in sorted(self._roots, key=len, reverse=True):
            names = "/+(?:\\./+)*".join(map(re.escape, root.rstrip("/").split("/")))
            if found := re.match(f"{names}(?:/+|$)", path, re.IGNORECASE if _is_windows(root) else 0):
                return path[found.end() :]
        return None

    def _outside(self, path: str, otherwise: str = "") -> PatchError:
        where = f"is not below {quote(self._roots[0])}, which is the repository" if self._roots else "has no root"
        names = [name for name in re.split(r"[/\\]", path[-MAX_PATH_BYTES:]) if name][-32:]
        endings = ["/".join(names[start:]) for start in range(len(names))]
        # The likeliest ending is the longest that leads furthest into the tree. With none, it is the file's own name.
        guess = max(endings, key=lambda ending: self._known_names(ending) or -ending.count("/"), default="")
        if otherwise and not self._known_names(guess):
            guess = otherwise
        advice = f" Did you mean {quote(guess)}?" if guess == "." or not _problem(guess) else ""
        return PatchError(
            f"The path {quote(path)} is absolute, and {where}. Give it relative to the repository.{advice}"
        )

    def _known_names(self, path: str) -> int:
        known = list(takewhile(bool, map(self._tree.entry, (*parents(path), path))))
        is_through_a_file = known and len(known) <= path.count("/") and known[-1] and known[-1].mode != FOLDER
        return 0 if is_through_a_file else len(known)


def _is_windows(root: str) -> bool:
    return not root.startswith("/") or root.startswith("//")


def clean_path(path: str) -> str:
    """The one spelling of a file's path inside the repository."""
    if problem := _problem(path):
        raise PatchError(f"The path {quote(path)} {problem}.")
    return "/".join(name for name in path.split("/") if name not in ("", "."))


def clean_root(root: str) -> str:
    """The one spelling of a root: with `/` between its names, also on Windows, and with none at the end."""
    if not _ABSOLUTE.match(root) or _CLIMBS.search(root):
        raise ValueError(f"should be an absolute path with no `..`, not {quote(root)}")
    is_share = root.startswith(("\\\\", "//"))
    names = (root if root.startswith("/") else root.replace("\\", "/")).split("/")
    rest = "/".join(name for name in names[1:] if name not in ("", "."))
    return f"{names[0]}/{'/' * is_share}{rest}"


def parents(path: str) -> list[str]:
    """The folders that hold a clean path, outermost first and without the root."""
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _problem(path: str) -> str | None:
    try:
        encoded = path.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return "is not valid Unicode"
    if not path.strip():
        return "is empty"
    if len(encoded) > MAX_PATH_BYTES:
        return f"is longer than {MAX_PATH_BYTES} bytes"
    names = encoded.split(b"/")
    if max(map(len, names)) > MAX_NAME_BYTES:
        return f"holds a name longer than {MAX_NAME_BYTES} bytes"
    if _CONTROL.search(path):
        return "holds a control character"
    if _ABSOLUTE.match(path):
        return "is absolute; give it relative to the repository's root"
    if _CLIMBS.search(path):
        return "holds `..`; give it relative to the repository's root"
    if _GIT_FOLDER.search(_HFS_IGNORABLE.sub("", path)):
        return "names git's own folder, which a patch cannot change"
    if names[-1] in (b"", b"."):
        return "names a folder, not a file"
    return None
