"""A policy for a Go module or workspace."""

import posixpath
import re

from patchkiln.config.manifests import parse
from patchkiln.config.policy import Check
from patchkiln.init.project import Project
from patchkiln.init.proposal import REPORT, Proposal

MARKERS = ("/go.mod", "/go.work")

# Since Go 1.24 compile errors come as JSON events, which Debian's gotestsum drops. GODEBUG brings the text back.
# `go test` would not run the tests of a package in which vet has an old finding.
_GOTESTSUM = f"GODEBUG=gotestjsonbuildtext=1 gotestsum --junitfile {REPORT} -- -vet=off ./..."
_NOT_BUILT = ("!testdata/", "!vendor/", "!_*", "!.*")


def propose(project: Project) -> Proposal:
    policy = Proposal("patchkiln/go", checks=checks(project, project))
    if not project.has("vendor/modules.txt"):
        modules = [".", *_used(project), *local_dependencies(project)]
        files = [posixpath.normpath(f"{folder}/{name}") for folder in modules for name in ("go.mod", "go.sum")]
        files += ["go.work", "go.work.sum"] if project.has("go.work") else []
        policy.setup_files = [f"/{name}" for name in dict.fromkeys(files)]
        policy.setup = ["go mod download"]
        policy.lock = ["go mod download all"]
        policy.lock_paths = [name for name in policy.setup_files if name.endswith(".sum") and ".." not in name]
    if not project.has("go.work") and project.upwards("go.work"):  # that workspace does not list this module
        policy.env["GOWORK"] = "off"
    if re.search(r"\b(gofmt|gofumpt|goimports|go[ -]fmt)\b", project.automation()):
        policy.fix, policy.fix_when = ["patchkiln-format gofmt"], ["*.go", "!testdata/", "!vendor/"]
    return policy


def checks(project: Project, _workspace: Project) -> dict[str, Check]:
    found = {}
    if project.has("go.mod") and project.find("*.go", *_NOT_BUILT):
        found["vet"] = Check(run="go vet ./...", report="log")
        if any(map(_runs_by_default, map(project.text, project.find("*_test.go", *_NOT_BUILT)))):
            found["tests"] = Check(run=_GOTESTSUM, report="junit")
    return found


def members(project: Project) -> list[str]:
    return [folder for folder in _used(project) if folder != "." and not folder.startswith("..")]


def local_dependencies(project: Project) -> list[str]:
    """The modules that `replace` puts in the place of others."""
    text = project.text("go.mod") + project.text("go.work")
    return [posixpath.normpath(folder) for folder in re.findall(r'^[^/\n].*=>[ \t]*"?(\.[^\s"]*)', text, re.M)]


def imported_siblings(member: Project, workspace: Project) -> list[str]:
    """In a workspace, a module may import another that its go.mod does not name."""
    required = parse("go.mod", member.text("go.mod").encode()).needs
    source = "".join(map(member.text, member.find("*.go", *_NOT_BUILT)))
    names = {folder: parse("go.mod", workspace.text(f"{folder}/go.mod").encode()).name for folder in _used(workspace)}
    return [
        workspace.from_root(folder)
        for folder, name in names.items()
        if name and name not in required and re.search(f'"{re.escape(name)}["/]', source)
    ]


def _used(project: Project) -> list[str]:
    folders = re.findall(r'^[ \t]*(?:use[ \t]+)?"?([\w.][^\s"]*)"?[ \t]*(?://.*)?$', project.text("go.work"), re.M)
    return [folder for folder in map(posixpath.normpath, folders) if project.has(f"{folder}/go.mod")]


def _runs_by_default(test_file: str) -> bool:
    """A build constraint such as `integration` leaves a file out unless it is asked for."""
    is_left_out = re.search(r"^//go:build (?!.*(!|linux|unix|go1|cgo))", test_file, re.M)
    return not is_left_out and bool(re.search(r"^func (Test|Example|Fuzz)", test_file, re.M))
