"""Make sure that Python checks load the copy, and not an installed package of the same name."""

import posixpath
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from patchkiln.tree import Tree
from patchkiln_sandbox.api import REPO, ROOT

COPY = f"{ROOT}/{REPO}"
_NOT_THE_PRODUCT = re.compile(
    r"tests?|testing|test_.*|.*_tests?|docs?|examples?|scripts|tools|benchmarks?|conftest|setup|noxfile|manage|__.*"
)
# The working folder goes last: `pytest` does not put it on the path, so an installed package would win there.
_PROBE = f"""\
import importlib.util, os, sys
sys.path.append(sys.path.pop(0))
for path in sys.argv[1:]:
    if not (os.path.isdir(path) or os.path.exists(path + ".py")):
        continue
    name = os.path.basename(path)
    spec = importlib.util.find_spec(name)
    found = spec and (spec.origin or [*spec.submodule_search_locations][0])
    if not (found or "").startswith("{COPY}/"):
        sys.exit("checks would load %s from %s, not from the copy" % (name, found or "nowhere"))
"""


def top_level_modules(source: Path | Tree) -> list[str]:
    """The names that a project's own Python code is imported by."""
    return find_code(source)[1]


def find_code(source: Path | Tree) -> tuple[str, list[str]]:
    """The folder that belongs on Python's path, and the packages in it or else its single modules."""
    folders = [folder for folder in ("src", "", "lib") if not (folder and "__init__.py" in _children(source, folder))]
    for folder in folders:
        names = filter(_is_product, _children(source, folder))
        if packages := [name for name in names if "__init__.py" in _children(source, posixpath.join(folder, name))]:
            return folder, sorted(packages)
    for folder in folders:
        stems = (name.removesuffix(".py") for name in _children(source, folder) if name.endswith(".py"))
        if modules := sorted(filter(_is_product, stems)):
            return folder, modules
    return "", []


def import_probe(modules: Iterable[str], folder: str) -> str:
    """A shell command that fails unless each module that `folder` still has resolves there. It imports none."""
    return shlex.join(["python3", "-c", _PROBE, *(posixpath.join(folder, name) for name in modules)])


def _is_product(name: str) -> bool:
    return name.isidentifier() and name not in sys.stdlib_module_names and not _NOT_THE_PRODUCT.fullmatch(name)


def _children(source: Path | Tree, folder: str) -> list[str]:
    if isinstance(source, Path):
        return [child.name for child in (source / folder).glob("*")]
    return list(source.list(folder))
