"""Which other packages a project's tests cannot be loaded without."""

import posixpath
import re
import sys
from collections.abc import Iterable, Iterator

from patchkiln.helpers.python.layout import code_in
from patchkiln.helpers.python.manifest import normal
from patchkiln.init.project import Project

# An import that is indented is conditional, or is put off until it is needed.
_IMPORT = re.compile(r"^(?:import +([\w.]+)|from +(\.*)([\w.]*) +import +\(?([\w, ]*))", re.M)
_SEVERAL = re.compile(r"^import +\w[\w. ]*,[\w., ]*", re.M)
_OTHER_NAMES = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "bson": "pymongo",
    "cv2": "opencv-python",
    "factory": "factory-boy",
    "git": "gitpython",
    "pil": "pillow",
    "pkg-resources": "setuptools",
    "psycopg2": "psycopg2-binary",
    "rest-framework": "djangorestframework",
    "sklearn": "scikit-learn",
}


def imported(project: Project, files: Iterable[str]) -> set[str]:
    """The top-level modules from outside that these files import, themselves or through the project's own."""
    known, outside = set(project.files), set()
    tops = dict.fromkeys([code_in(project.folder)[0], ""])
    waiting = list(files)
    seen = set(waiting)
    for path in waiting:
        text = _SEVERAL.sub(lambda line: line[0].replace(",", "\nimport "), project.text(path))
        for plain, dots, module, names in _IMPORT.findall(text):
            folder, parts = posixpath.dirname(path), (plain or module).split(".")
            starts = [posixpath.join(folder, *[".."] * (len(dots) - 1))] if dots else [*tops, folder]
            own = [file for start in starts for file in _files_of(start, parts, names.split(",")) if file in known]
            waiting += [file for file in dict.fromkeys(own) if file not in seen]
            seen.update(own)
            if not own and not dots and parts[0] not in sys.stdlib_module_names:
                outside.add(parts[0])
    return outside


def packages_for(module: str) -> set[str]:
    """The names that a package with this module is likely to have. They only pick among what a project declares."""
    name = normal(module)
    return {name, _OTHER_NAMES.get(name, name), f"py{name}", f"python-{name}", f"{name}-python", f"django-{name}"}


def _files_of(start: str, parts: list[str], names: list[str]) -> Iterator[str]:
    modules = [parts[: count + 1] for count in range(len(parts))] + [[*parts, name.strip()] for name in names]
    for module in modules:
        path = posixpath.normpath(posixpath.join(start, *module))
        yield from (f"{path}.py", f"{path}/__init__.py")
