"""Which Python a project gets."""

import re
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .files import ProjectError, read_text, upwards
from .locks import Pin

# Each file that may name a version, and where in it the version stands.
_VERSION_FILES = {
    ".python-version": r"^(?:cpython[-@]|python)?3\.(\d+)",
    "runtime.txt": r"^(?:python-)?3\.(\d+)",
    ".tool-versions": r"^python\s+3\.(\d+)",
    "mise.toml": r"""^python\s*=[^\d\n]*3\.(\d+)""",
    ".mise.toml": r"""^python\s*=[^\d\n]*3\.(\d+)""",
    "Pipfile": r"""^python_(?:full_)?version\s*=\s*["']3\.(\d+)""",
}
OLDEST_GUESS = 8  # the first minor version that uv fully supports
_MINORS, _PATCHES = range(6, 30), range(40)


def named_version(folder: Path) -> tuple[int, Path] | None:
    """The minor version that the nearest file names, and that file."""
    for above in upwards(folder):
        for name, pattern in _VERSION_FILES.items():
            if found := re.search(pattern, read_text(above / name), re.M):
                return int(found[1]), above / name
    return None


def choose(preferred: int, requires_python: list[str]) -> tuple[int, list[int]]:
    """The preferred minor version if it is allowed, or else the nearest that is; and its allowed patch releases."""
    try:
        allowed = SpecifierSet(",".join(re.sub(r"([<>]=?\s*[\d.]*\d)\.\*", r"\1", one) for one in requires_python))
    except InvalidSpecifier as error:
        raise ProjectError(f"requires-python cannot be read: {error}") from None
    for minor in sorted(_MINORS, key=lambda minor: (abs(minor - preferred), minor)):
        if patches := [patch for patch in _PATCHES if f"3.{minor}.{patch}" in allowed]:
            return minor, patches
    raise ProjectError(f"no Python from 3.{_MINORS[0]} on is {allowed}")


def newest_for(pins: list[Pin], *, by_date: bool) -> int:
    """The newest minor version for which every compiled package has a wheel.

    `by_date` also leaves out those that came after the newest pin, which says something only if all is pinned.
    """
    limits = [_MINORS[-1]]
    for pin in pins:
        built = [int(minor) for wheel in pin.wheels for minor in re.findall(r"-cp3(\d+)-cp3\w+-manylinux", wheel)]
        if built and not any(wheel.endswith("-any.whl") or "-abi3-" in wheel for wheel in pin.wheels):
            limits.append(max(built))
    if by_date and (newest := max((pin.released for pin in pins), default="")):
        # Python 3.11 came out in October 2022, and so on each year. Packages take half a year to follow.
        limits.append(int(newest[:4]) - 2012 - (newest[5:7] < "04"))
    return min(limits)


def conda_spec(minor: int, patches: list[int]) -> str:
    limit = f",<=3.{minor}.{patches[-1]}" if patches[-1] != _PATCHES[-1] else ""
    return f"python 3.{minor}.*,>=3.{minor}.{patches[0]}{limit}"
