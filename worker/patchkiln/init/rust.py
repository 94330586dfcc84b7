"""A policy for a Rust crate or workspace."""

import posixpath
import shlex

from patchkiln.config.policy import Check
from patchkiln.init.project import Project
from patchkiln.init.proposal import IN_A_COPY, REPORT, Proposal

MARKERS = ("/Cargo.toml",)

_TARGET_FOLDERS = {"bin": "src/bin", "test": "tests", "bench": "benches", "example": "examples"}
# nextest takes the report's path from a file alone. A repository's own `junit.path` would win in the default profile,
# so the path goes in a new profile, which inherits all else from the default one.
_NEXTEST = (
    f"printf '[profile.patchkiln.junit]\\npath = \"%s\"\\n' {REPORT} >/tmp/nextest.toml && "
    "cargo nextest run --tool-config-file patchkiln:/tmp/nextest.toml --profile patchkiln --workspace --no-fail-fast"
)


def propose(project: Project) -> Proposal:
    policy = Proposal("patchkiln/rust", setup_files=["Cargo.toml", "/Cargo.lock"])
    policy.setup_files += [f"/{name}" for name in project.find("/.cargo/config.toml")]
    # Cargo reads no manifest whose targets are missing, so it gets empty ones, in a copy.
    stand_ins = [
        IN_A_COPY,
        "for crate in $(find . -name Cargo.toml -printf '%h '); do mkdir -p $crate/src; touch $crate/src/lib.rs; done",
    ]
    if targets := _named_targets(project):
        stand_ins.append(f"for file in {shlex.join(targets)}; do install -D /dev/null $file; done")
    policy.setup = [" && ".join([*stand_ins, "cargo fetch"])]
    if "Cargo.lock" in project.files:
        policy.lock = [" && ".join([*stand_ins, 'cargo update --workspace && cp Cargo.lock "$OLDPWD"'])]
        policy.lock_paths = ["/Cargo.lock"]
    policy.checks["tests"] = Check(run=f"{_NEXTEST} --offline", report="junit")
    if project.find("/src/lib.rs", "/*/src/lib.rs", "/crates/*/src/lib.rs"):  # nextest does not run these
        policy.checks["doctests"] = Check(run="cargo test --offline --workspace --doc")
    return policy


def _named_targets(project: Project) -> list[str]:
    """The files that Cargo would look for, for targets that have a name and no path."""
    return [
        posixpath.join(posixpath.dirname(manifest), folder, f"{target['name']}.rs")
        for manifest in project.find("Cargo.toml", "!tests/", "!target/")
        for kind, folder in _TARGET_FOLDERS.items()
        for target in project.toml(manifest).get(kind, ())
        if "name" in target and "path" not in target
    ]
