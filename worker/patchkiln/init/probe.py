"""Make sure that Python checks load the copy, and not an installed package of the same name."""

import shlex
from collections.abc import Iterable
from importlib import resources

from patchkiln.helpers.python import layout
from patchkiln.tree import Tree
from patchkiln_sandbox.api import REPO, ROOT

COPY = f"{ROOT}/{REPO}"


def find_code(tree: Tree) -> tuple[str, list[str]]:
    """The folder that belongs on Python's path, and the packages in it or else its single modules."""
    return layout.find_code(tree.list, tree.entry)


def import_probe(modules: Iterable[str]) -> str:
    """A shell command that fails if one of the modules would be loaded from elsewhere. It needs no helper."""
    source = resources.files("patchkiln.helpers.python").joinpath("probe.py").read_text()
    return shlex.join(["python3", "-c", source, COPY, *modules])
