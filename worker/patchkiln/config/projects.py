"""Which of a monorepo's projects a change affects.

A file belongs to the innermost project whose folder holds it. A change spreads from there to all that depend on that
project, by their manifests, by `affected_by` or by a symbolic link. Whatever reaches no check affects every project.
"""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import filterfalse

from patchkiln.config.manifests import MANIFESTS, manifests_in
from patchkiln.config.paths import matcher
from patchkiln.config.policy import POLICY_FILE, Policy
from patchkiln.tree import Tree


class ProjectGraph:
    def __init__(self, policy: Policy, tree: Tree, links: Collection[str] = ()) -> None:
        """`tree` is the commit below the change, so that a batch cannot drop the dependency that has it checked.

        `links` are that commit's symbolic links.
        """
        self._policy, self._projects, self._tree, self._links = policy, policy.projects, tree, links
        self._members: dict[str, list[str]] = defaultdict(list)
        for name, project in self._projects.items():
            if project.member_of:
                self._members[project.member_of].append(name)
        self._dependents: dict[str, set[str]] = defaultdict(set)
        for name, needs in dependencies(policy, tree).items():
            for other in needs:
                self._dependents[other].add(name)

    def affected(self, changed: Collection[str], reinstalled: Iterable[str] = ()) -> set[str]:
        """`reinstalled` are projects whose setup files have changed, also by way of what those include."""
        everything, projects = set(self._projects), self._projects
        if POLICY_FILE in changed:
            return everything
        # Many projects name the same few patterns, and a batch may hold 100,000 files.
        watchers: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, project in projects.items():
            for patterns in filter(None, (project.outside_paths, project.setup_files)):
                watchers[tuple(patterns)].append(name)
        watching = [(matcher(patterns), names) for patterns, names in watchers.items()]
        is_unchecked, owners = matcher(self._policy.unchecked_paths), owner_finder(self._policy)

        def sources(path: str) -> frozenset[str]:
            # With the slash, a submodule or a link is named by a pattern for a folder.
            watched = (names for matches, names in watching if matches(path) or matches(f"{path}/"))
            return frozenset(owners(path)).union(*watched)

        by_sources = defaultdict(list)
        for path in filterfalse(is_unchecked, changed):
            by_sources[sources(path)].append(path)
        linking = (name for link in filterfalse(is_unchecked, self._links_to(changed)) for name in sources(link))
        found = self._spread({*reinstalled, *linking})
        for names, paths in by_sources.items():
            reached = self._spread(names)
            wanted = {tuple(check.paths) for name in reached for check in projects[name].checks.values()}
            if () not in wanted and not all(any(matcher(one)(path) for one in wanted) for path in paths):
                return everything
            found |= reached
        return found

    def _links_to(self, changed: Iterable[str]) -> set[str]:
        """The symbolic links through which one of these files can be read, also by way of other links."""
        ending_at, passing = defaultdict(list), defaultdict(list)
        for link in self._links:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(link), os.fsdecode(self._tree.read(link))))
            ending_at[target].append(link)
            for folder in _upwards(target):
                passing[folder].append(link)
        found, waiting = set[str](), list(changed) if self._links else []
        while waiting:
            path = waiting.pop()
            new = set(passing.pop(path, ())).union(*(ending_at.pop(folder, ()) for folder in _upwards(path))) - found
            found |= new
            waiting += new
        return found

    def _spread(self, sources: Iterable[str]) -> set[str]:
        # What affects a workspace affects its members, unless it came from one of them.
        waiting, seen = [(name, True) for name in sources], set[tuple[str, bool]]()
        while waiting:
            if (step := waiting.pop()) in seen:
                continue
            seen.add(step)
            name, reaches_members = step
            workspace = self._projects[name].member_of
            waiting += [(other, other != workspace) for other in self._dependents[name]]
            waiting += [(workspace, False)] if workspace else []
            waiting += [(member, True) for member in self._members[name] if reaches_members]
        return {name for name, _ in seen}


def checks_for(policy: Policy, changed: Collection[str], affected: Collection[str]) -> set[str]:
    """The checks that a change to these files calls for, given the projects that it affects."""
    project_of = policy.project_of_check
    return {
        name
        for name, check in policy.checks.items()
        if name not in project_of or project_of[name] in affected
        if not check.paths or any(map(matcher(check.paths), changed))
    }


def owner_finder(policy: Policy) -> Callable[[str], list[str]]:
    """A function that names the project to which a file belongs, or several if they share a folder."""
    in_folder = defaultdict(list)
    for name, project in policy.projects.items():
        in_folder[project.folder].append(name)

    return lambda path: next((in_folder[folder] for folder in _upwards(path) if folder in in_folder), [])


def _upwards(path: str) -> Iterator[str]:
    """The path, and each folder above it. The last is the root."""
    while path:
        yield path
        path = path.rpartition("/")[0]
    yield "."


def dependencies(policy: Policy, tree: Tree) -> dict[str, set[str]]:
    """The other projects that each one depends on directly."""
    manifests = {name: manifests_in(tree, project.folder) for name, project in policy.projects.items()}
    makers, in_folder = defaultdict(set), defaultdict(set)
    for name, by_kind in manifests.items():
        for kind, manifest in by_kind.items():
            makers[kind, manifest.name].add(name)
        in_folder[policy.projects[name].folder].add(name)
    found = {}
    for name, project in policy.projects.items():
        needs = policy.projects.keys() & project.affected_by
        for kind, manifest in manifests[name].items():
            workspace = manifests[project.member_of or name].get(kind, manifest)
            for package in manifest.needs | {real for alias, real in workspace.aliases if alias in manifest.needs}:
                needs |= makers[kind, package]
            for folder in manifest.folders:
                needs |= in_folder[posixpath.normpath(posixpath.join(project.folder, folder))]
        found[name] = needs - {name}
    return found


def unlisted_projects(policy: Policy, added: Iterable[str]) -> list[str]:
    """The folders, beside those of the policy's projects, in which these new files start another project."""
    folders = {project.folder for project in policy.projects.values()}
    parents = {posixpath.dirname(folder) for folder in folders - {"."}}
    is_unchecked = matcher(policy.unchecked_paths)
    return sorted(
        {
            folder
            for folder, name in map(posixpath.split, added)
            if name in MANIFESTS and folder and folder not in folders and posixpath.dirname(folder) in parents
            if not is_unchecked(f"{folder}/{name}")
        }
    )
