"""Which of a monorepo's projects a change affects.

A file belongs to the innermost project whose folder holds it. A change spreads from there to all that depend on that
project, by their manifests or by `affected_by`. Whatever reaches no check in this way affects every project.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from patchkiln.config.manifests import MANIFESTS, manifests_in
from patchkiln.config.paths import matcher
from patchkiln.config.policy import POLICY_FILE, Policy
from patchkiln.tree import Tree


class ProjectGraph:
    def __init__(self, policy: Policy, tree: Tree) -> None:
        """`tree` is the commit below the change, so that a batch cannot cut the link by which it would be checked."""
        self._policy, self._projects = policy, policy.projects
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
        sources = {
            frozenset([*owners(path), *(name for matches, names in watching if matches(path) for name in names)])
            for path in changed
            if not is_unchecked(path)
        }
        found = self._spread(reinstalled)
        for reached in map(self._spread, sources):
            if not any(projects[name].checks for name in reached):
                return everything
            found |= reached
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

    def owners(path: str) -> list[str]:
        while path and path not in in_folder:
            path = path.rpartition("/")[0]
        return in_folder.get(path or ".", [])

    return owners


def dependencies(policy: Policy, tree: Tree) -> dict[str, set[str]]:
    """The other projects that each one depends on directly."""
    manifests = {name: manifests_in(tree, project.folder) for name, project in policy.projects.items()}
    makers = defaultdict(set)
    for name, by_kind in manifests.items():
        for kind, manifest in by_kind.items():
            makers[kind, manifest.name].add(name)
    found = {}
    for name, project in policy.projects.items():
        needs = policy.projects.keys() & project.affected_by
        for kind, manifest in manifests[name].items():
            workspace = manifests[project.member_of or name].get(kind, manifest)
            for package in manifest.needs | {real for alias, real in workspace.aliases if alias in manifest.needs}:
                needs |= makers[kind, package]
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
