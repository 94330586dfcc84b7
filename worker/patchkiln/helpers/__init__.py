"""The programs that a policy's commands can call in a sandbox. Each file of bin/ is on PATH there.

They are written into the environment's layer, so they work in any image and cost a warm job nothing.
"""

import functools
import hashlib
import importlib.util
from pathlib import Path

FOLDER = "helpers"  # under the sandbox's root
ON_CHANGED = "patchkiln-on-changed"  # the one that reads $PATCHKILN_CHANGED
PREFIX = "patchkiln-"  # of every program's name

Files = dict[str, tuple[int, bytes]]  # by path from the sandbox's root, the mode and the content

_LIBRARIES = ("packaging", "yaml")  # plain Python, for the helpers that are written in it


def files() -> Files:
    found = _own_files()
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        found |= _read(Path(spec.origin).parent, "*.py", f"{FOLDER}/{name}")
    return found


@functools.cache
def fingerprint() -> str:
    """Part of each environment's key, so that what an older release's helpers made is not used."""
    return hashlib.sha256(repr(_own_files()).encode()).hexdigest()


def _own_files() -> Files:
    return _read(Path(__file__).parent, "*/*", FOLDER)


def _read(folder: Path, pattern: str, destination: str) -> Files:
    # An installer may drop the executable bit, so the folder decides it.
    return {
        f"{destination}/{path.relative_to(folder)}": (
            0o100755 if path.parent.name == "bin" else 0o100644,
            path.read_bytes(),
        )
        for path in sorted(folder.rglob(pattern))
        if path.is_file() and "__pycache__" not in path.parts
    }
