"""Which paths a patch may name."""

import re

from patchkiln.patch.errors import PatchError, quote

MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_HFS_IGNORABLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
# Windows also splits at a backslash, drops trailing dots and spaces, and reads `name:stream` as `name`.
_GIT_FOLDER = re.compile(r"(?:^|[/\\])(?:\.git|git~1)[. ]*(?:$|[/\\:])", re.IGNORECASE)
_CLIMBS = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\])")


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
