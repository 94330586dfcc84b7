"""A policy for a Rust crate or workspace."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import Any

from patchkiln.config.policy import Check
from patchkiln.init.project import Project, dig, escaped
from patchkiln.init.proposal import Proposal, from_git_host

MARKERS = ("/Cargo.toml",)

_TEST = re.compile(r"#\[(\w+::)*(\w*test|test_case|rstest)\b")
_ATTRIBUTES = re.compile(r"(?:#!?\[[^\n]*+\s*+)++(?:(?:pub\S* )?mod (\w+))?")
_EVERY_FEATURE = re.compile(r"--(all-features|each-feature|feature-powerset)")
_UNSTABLE = re.compile(r"#!\[cfg_attr\([^\]]*feature *=[^\]]*\bfeature\(")
_HARNESSES_FOR_NEXTEST = {"libtest-mimic", "libtest2-mimic", "datatest-stable"}


def propose(project: Project) -> Proposal:
    policy = Proposal("patchkiln/rust", checks=checks(project, project), setup=["patchkiln-cargo fetch"])
    outside = [f"/{folder}/Cargo.toml" for folder in _with_workspaces(project, local_dependencies(project))]
    own = {".", *members(project), *local_dependencies(project)}
    policy.setup_files = ["Cargo.toml", *(f"!/{folder}/" for folder in project.nested if folder not in own)]
    policy.setup_files += [*(name for name in outside if name.startswith("/../")), "/Cargo.lock"]
    if settings := project.upwards(".cargo/config.toml", ".cargo/config"):
        policy.setup_files.append(f"/{settings}")
    if "Cargo.lock" in project.files:
        policy.lock, policy.lock_paths = ["patchkiln-cargo lock"], ["/Cargo.lock"]
    if settings and re.search(r"^replace-with *= *.vendor", project.text(settings), re.M):
        policy.setup, policy.lock, policy.lock_paths = [], [], []
    _add_toolchain(policy, project)
    if project.upwards("rustfmt.toml", ".rustfmt.toml") or re.search(
        r"rustfmt|\bcargo\b.* fmt\b", project.automation()
    ):
        policy.fix, policy.fix_when = ["patchkiln-format patchkiln-cargo rustfmt"], ["*.rs"]
    urls = (source["git"] for folder in own for source in _sources(project, folder) if "git" in source)
    policy.todo += from_git_host(urls) if policy.setup else []
    return policy


def checks(crate: Project, workspace: Project) -> dict[str, Check]:
    manifest = crate.toml("Cargo.toml")
    if not (name := dig(manifest, "package", "name")):
        return {}
    options = f" -p {shlex.quote(str(name))}" if dig(manifest, "workspace", "default-members") else ""
    features = ["default"]
    if _tests_all_features(crate, workspace):
        options += " --all-features"
        features += manifest.get("features", ())
    library = manifest.get("lib", {})
    kinds = set(library.get("crate-type", ["lib"]))
    if "extension-module" in crate.text("Cargo.toml"):  # it is linked only when Python loads it
        return {"build": Check(run=f"patchkiln-cargo check{options}")}
    if not _has_tests(
        crate, manifest, features
    ):  # this compiles it, and runs its doctests and any tests that come later
        return {"build": Check(run=f"patchkiln-cargo test{options}")}
    has_own_harness = any(target.get("harness") is False for target in manifest.get("test", ()))
    if has_own_harness and _HARNESSES_FOR_NEXTEST.isdisjoint(manifest.get("dev-dependencies", ())):
        return {"tests": Check(run=f"patchkiln-cargo test{options}")}
    # nextest gives each test a process, so the static locks and counters that keep tests apart no longer do.
    is_used = workspace.has(".config/nextest.toml") or "nextest" in workspace.automation()
    found = {"tests": Check(run=f"patchkiln-cargo nextest{'' if is_used else ' -j1'}{options}", report="junit")}
    has_library = crate.has(library.get("path", "src/lib.rs")) and kinds & {"lib", "rlib", "proc-macro"}
    if has_library and library.get("doctest", True):  # nextest does not run these
        found["doctests"] = Check(run=f"patchkiln-cargo doctests{options}", report="log")
    return found


def example_checks(project: Project, examples: list[str]) -> dict[str, Check]:
    """Examples that are members of the workspace are no projects, but a change to one should still compile."""
    names = (str(dig(project.toml(f"{folder}/Cargo.toml"), "package", "name")) for folder in examples)
    run = shlex.join(["patchkiln-cargo", "check", *(f"-p{name}" for name in names)])
    return {"examples": Check(run=run, paths=[f"/{escaped(folder)}/" for folder in examples])}


def members(project: Project) -> list[str]:
    """Those that the workspace lists, and the crates in its folder that they depend on."""
    workspace = project.toml("Cargo.toml").get("workspace")
    if not isinstance(workspace, dict):
        return []
    listed = project.folders_with("Cargo.toml", workspace.get("members", ()))
    excluded = tuple(f"{posixpath.normpath(folder)}/" for folder in workspace.get("exclude", ()))
    named = set(map(posixpath.normpath, workspace.get("members", ())))
    return [
        folder
        for folder in _reached(project, [".", *listed])
        if folder != "." and (folder in named or not f"{folder}/".startswith(("../", *excluded)))
    ]


def local_dependencies(project: Project) -> list[str]:
    own = [".", *members(project)]
    return [folder for folder in _reached(project, own) if folder not in own]


def _reached(project: Project, start: list[str]) -> list[str]:
    folders = list(dict.fromkeys(start))
    for folder in folders:  # which grows
        paths = (source["path"] for source in _sources(project, folder) if isinstance(source.get("path"), str))
        for other in (posixpath.normpath(posixpath.join(folder, path)) for path in paths):
            if other not in folders and project.has(f"{other}/Cargo.toml"):
                folders.append(other)
    return sorted(folders)


def _with_workspaces(project: Project, crates: list[str]) -> list[str]:
    """A crate of another workspace inherits keys from that one's manifest."""
    above = (f"{crate}/{'../' * up}" for crate in crates for up in range(1, project.from_root(crate).count("/") + 2))
    roots = (folder for folder in map(posixpath.normpath, above) if "workspace" in project.toml(f"{folder}/Cargo.toml"))
    return list(dict.fromkeys([*crates, *roots]))


def _sources(project: Project, folder: str) -> Iterator[dict[str, Any]]:
    """Each dependency that a manifest gives as a table."""
    manifest = project.toml(f"{folder}/Cargo.toml")
    scopes = [manifest, manifest.get("workspace", {}), *manifest.get("target", {}).values()]
    tables = [table for scope in scopes for key, table in scope.items() if key.endswith("dependencies")]
    for table in (*tables, *manifest.get("patch", {}).values()):
        yield from (source for source in table.values() if isinstance(source, dict))


def _add_toolchain(policy: Proposal, project: Project) -> None:
    if not (file := project.upwards("rust-toolchain", "rust-toolchain.toml")):
        return
    text = project.text(file).strip()
    channel = str(dig(project.toml(file), "toolchain", "channel")) if "toolchain" in text else text
    if re.match(r"\d+\.\d+", channel):
        policy.setup_files.append(f"/{file}")
        policy.setup.insert(0, "patchkiln-cargo toolchain")
    elif channel not in ("stable", "None"):
        policy.todo.append(
            f"{project.from_root(file)} asks for the toolchain {channel}, and patchkiln/rust has a stable one."
            " If the code needs it, name an image of your own that has it and cargo-nextest."
        )


def _tests_all_features(crate: Project, workspace: Project) -> bool:
    """Whether the project's own CI does, and none of the crate's features needs a nightly compiler."""
    commands = re.findall(r"\bcargo (?:hack |llvm-cov )?(?:test|nextest)\b.*", workspace.automation())
    is_done = any(
        _EVERY_FEATURE.search(line) and not re.search(r" -p |--package|--manifest", line) for line in commands
    )
    needs_nightly = _UNSTABLE.search(crate.text("src/lib.rs") + crate.text("src/main.rs"))
    features = set(crate.toml("Cargo.toml").get("features", ())) - {"default"}
    return is_done and bool(features) and not needs_nightly and not features & {"nightly", "rustc-dep-of-std"}


def _has_tests(crate: Project, manifest: dict[str, Any], enabled: list[str]) -> bool:
    """Whether some test surely runs on Linux with these features. A report with no test in it never passes."""
    for feature in enabled:  # which grows
        enabled += [other for other in dig(manifest, "features", feature) or () if other not in enabled]

    def is_off(attributes: str) -> bool:
        conditions = " ".join(re.findall(r"\[cfg\((?!not\().*", attributes))
        features = re.findall(r'feature *= *"([^"]*)"', conditions)
        elsewhere = re.search(r"windows|macos|wasm|loom|miri|nightly", conditions) and not re.search(
            "unix|linux", conditions
        )
        return bool(elsewhere or set(features) - set(enabled) or "#[ignore" in attributes)

    needing = {
        target.get("name")
        for target in manifest.get("test", ())
        if set(target.get("required-features", ())) - set(enabled)
    }
    files = crate.find("*.rs", "!/examples/", "!/benches/", "!/tests/*/*/", "!ui/", "!fixtures/", "!/fuzz/")
    blocks = {path: list(_ATTRIBUTES.finditer(_without_comments(crate.text(path)))) for path in files}
    off = {*needing, *(block[1] for found in blocks.values() for block in found if block[1] and is_off(block[0]))}
    for path, found in blocks.items():
        if off.isdisjoint(path.removesuffix(".rs").split("/")[1:]):
            for block in found:
                if is_off(block[0]) and (block[0].startswith("#!") or (block[1] and block.string[block.end()] != ";")):
                    break  # the rest of the file is, or may be, inside it
                if _TEST.search(block[0]) and not is_off(block[0]):
                    return True
    return False


def _without_comments(source: str) -> str:
    return re.sub(r"(?m)^[ \t]*+//.*", "", source) + "\n"
