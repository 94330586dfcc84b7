"""Noticing when something that was made from a snapshot's source would outlive the file that it came from."""

import re
from collections.abc import Iterable, Set

# Their tools notice for themselves what has changed or gone.
_CACHES = ("__pycache__", "_cache", ".cache", ".git")
_BYTECODE = re.compile(r"/__pycache__/[^./]+\.([^/]+)\.pyc$")
_NATIVE = "*native*"
_LIBRARIES = (".so", ".a", ".o", ".node")
_COMPILED = (".c", ".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp", ".pyx", ".pxd", ".pxi", ".rs", ".f", ".f90", ".S")


def is_installed(path: str) -> bool:
    """Whether a path lies among packages or caches."""
    return _in_cache(path) or not {"node_modules", "site-packages"}.isdisjoint(path.split("/"))


def _in_cache(path: str) -> bool:
    return any(folder.endswith(_CACHES) for folder in path.split("/"))


def origins(products: Iterable[str]) -> frozenset[str]:
    """The stems of the sources that these files may come from: `fast` for libfast.so, `api` for api_pb2.py."""
    stems = set()
    for path in products:
        if not _in_cache(path):
            stem = _stem(path)
            stems |= {stem, stem.removesuffix("_pb2").removesuffix("_pb"), stem.removeprefix("lib")}
            if path.endswith(_LIBRARIES):
                stems.add(_NATIVE)
    return frozenset(stems - {""})


def feeds(source: str, stems: Set[str]) -> bool:
    """Whether a product with one of these origins may have been made from `source`. It errs towards yes."""
    return _stem(source) in stems or (_NATIVE in stems and source.endswith(_COMPILED))


def bytecode_tags(products: Iterable[str]) -> frozenset[str]:
    """Such as `cpython-312`, for each Python that left bytecode."""
    return frozenset(found[1] for path in products if (found := _BYTECODE.search(path)))


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]
