"""A policy for a Go module."""

from patchkiln.config.policy import Check
from patchkiln.init.project import Project
from patchkiln.init.proposal import REPORT, Proposal

MARKERS = ("/go.mod",)

# Since Go 1.24 compile errors come as JSON events, which Debian's gotestsum drops. GODEBUG brings the text back.
_GOTESTSUM = f"GODEBUG=gotestjsonbuildtext=1 gotestsum --junitfile {REPORT} -- ./..."


def propose(project: Project) -> Proposal:
    policy = Proposal("patchkiln/go")
    if not project.has("vendor/modules.txt"):
        policy.setup_files = ["go.mod", "go.sum", *(f"/{name}" for name in project.find("/go.work", "/go.work.sum"))]
        policy.setup = ["go mod download"]
        policy.lock, policy.lock_paths = ["go mod download all"], ["/go.sum"]
    policy.checks["vet"] = Check(run="go vet ./...", report="log")
    if project.find("*_test.go"):
        policy.checks["tests"] = Check(run=_GOTESTSUM, report="junit")
    return policy
