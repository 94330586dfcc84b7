"""Partial clones, which fetch a file's content only when it is first needed.

A job needs only the files of the commits that it works on, and a clone has those of every commit that it has checked
out. We fetch no others, since that would run the repository's own settings and write to it before a landing.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.git.objects import has_promisor_packs
from patchkiln.git.refs import read_text
from patchkiln.git.repository import Repository

# How git and we say that an object is not there.
_MISSING = re.compile(
    r"has no (blob|tree)|lacks the tree|cannot be read|(unable to|could not) read|bad tree|not a tree"
)


@contextmanager
def explaining_missing_objects(repository: Repository) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        path = repository.source.path
        if not (path and _MISSING.search(str(fault)) and is_partial(repository)):
            raise
        raise Fault(
            f"{path} is a partial clone, and has not fetched all the files that this job needs. "
            "Run `git fetch --refetch --no-filter` there (git 2.36 or later), or clone it again without --filter. "
            f"The cause: {fault}",
            lasting=True,
        ) from fault


def is_partial(repository: Repository) -> bool:
    objects = read_text(repository.git_dir / "objects/info/alternates")
    return bool(objects and has_promisor_packs(Path(objects)))
