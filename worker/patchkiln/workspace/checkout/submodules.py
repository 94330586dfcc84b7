"""Finding the repository that holds a submodule's commit."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace

from patchkiln.errors import BadRequest, Fault
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from patchkiln.workspace.checkout.addresses import beside, published_settings, settings
from patchkiln.workspace.checkout.history import real_git_dir

GITMODULES = ".gitmodules"


@contextmanager
def open_submodule(repository: Repository, commit: str, path: str, oid: str) -> Iterator[Repository | None]:
    """A repository that has commit `oid`, or None where a recursive clone would leave the folder empty."""
    modules = published_settings(repository, commit, GITMODULES)
    name = _name_of(path, modules)
    if name is None and _name_of(path, settings(repository, commit, GITMODULES)):
        raise Fault(f"Submodule {path} cannot be fetched until a commit on a branch names it in {GITMODULES}.", True)
    if name is None or modules.get(f"submodule.{name}.update") == "none":
        yield None
        return

    cause = "its URL is neither relative nor on the repository's own host, and no local copy of it is at hand"
    for source in _sources(repository, name, modules.get(f"submodule.{name}.url", "")):
        try:
            module = Repository(source, repository.git_dir / "submodules")
        except BadRequest as error:
            cause = str(error)
            continue
        with closing(module):
            if not module.has(oid):
                module.refresh()
            if module.has(oid):
                yield module
                return
        cause = f"{source.public_url} does not have commit {oid} on a branch or tag"
    raise Fault(f"Submodule {path} cannot be checked out: {cause}", lasting=True)


def _name_of(path: str, modules: Mapping[str, str]) -> str | None:
    keys = (key for key, value in modules.items() if key.endswith(".path") and value.rstrip("/") == path)
    return next((key.removeprefix("submodule.").removesuffix(".path") for key in keys), None)


def _sources(repository: Repository, name: str, url: str) -> Iterator[Source]:
    cloned = real_git_dir(repository) / f"modules/{name}"
    if ".." not in name.split("/") and cloned.is_dir():
        yield Source(str(cloned))
    if address := beside(repository.source, url):
        yield replace(repository.source, url=address)
