"""Where a project keeps its Python code."""

import posixpath
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

_NOT_THE_PRODUCT = re.compile(
    r"tests?|testing|test_.*|.*_tests?|docs?|examples?|scripts|tools|bench(marks?)?|conftest|setup|noxfile|manage|__.*"
)


def find_code(children: Callable[[str], Iterable[str]], has: Callable[[str], object]) -> tuple[str, list[str]]:
    """The folder that belongs on Python's path, and the packages in it or else its single modules."""
    folders = [folder for folder in ("src", "", "lib") if not (folder and has(f"{folder}/__init__.py"))]
    for folder in folders:
        names = filter(_is_product, children(folder))
        if packages := [name for name in names if has(posixpath.join(folder, name, "__init__.py"))]:
            return folder, sorted(packages)
    for folder in folders:
        stems = (name.removesuffix(".py") for name in children(folder) if name.endswith(".py"))
        if modules := sorted(filter(_is_product, stems)):
            return folder, modules
    return "", []


def code_in(project: Path) -> tuple[str, list[str]]:
    return find_code(
        lambda folder: [child.name for child in (project / folder).glob("*")], lambda path: (project / path).is_file()
    )


def code_paths(project: Path) -> list[str]:
    """The folders of those packages, or the files of those modules."""
    folder, names = code_in(project)
    paths = (posixpath.join(folder, name) for name in names)
    return [path if (project / path / "__init__.py").is_file() else f"{path}.py" for path in paths]


def _is_product(name: str) -> bool:
    return name.isidentifier() and name not in sys.stdlib_module_names and not _NOT_THE_PRODUCT.fullmatch(name)
