"""A policy for a Node project or workspace."""

import posixpath
import re
from typing import Any

from patchkiln import helpers
from patchkiln.config.policy import Check
from patchkiln.init.project import Project, dig
from patchkiln.init.proposal import REPORT, Proposal, from_git_host
from patchkiln_sandbox.api import ROOT
from patchkiln_sandbox.storage import digest

MARKERS = ("/package.json",)

_LOCK_FILES = {
    "package-lock.json": "npm",
    "npm-shrinkwrap.json": "npm",
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "bun.lock": "bun",
    "bun.lockb": "bun",
}
_SETTINGS = (".npmrc", ".yarnrc", ".yarnrc.yml", "pnpm-workspace.yaml", ".pnpmfile.cjs", "bunfig.toml")
_YARN_FOLDERS = ("/.yarn/releases/", "/.yarn/plugins/", "/.yarn/patches/")
_YARN_INSTALLED = ("/.yarn/cache/", "/.pnp.*js")  # some projects commit them
_EXEC = {"npm": "npx --no --", "pnpm": "pnpm exec", "yarn": "yarn run", "bun": "bun run"}
_BUILD_MEMBERS = {
    "npm": "npm run build --workspaces --if-present",
    "pnpm": "pnpm --recursive run build",
    "yarn": "yarn workspaces foreach --all --topological-dev run build",
    "bun": "bun run --filter '*' build",
}
_FOR_EACH_MEMBER = re.compile(r"\b(turbo|nx|lerna|workspaces?|ws)\b|--(recursive|filter)\b|\s-[rF]\b")
_WRAPPERS = re.compile(r"((cross-env|npx|c8|nyc) +|\w+=(\"[^\"]*\"|'[^']*'|\S*) +)*")
_NODE_REPORTERS = (
    "--test-reporter=spec --test-reporter-destination=stdout "
    f"--test-reporter=junit --test-reporter-destination={REPORT}"
)
# The options that make each runner write a report. For Mocha, the last --bail and the last --reporter win.
_REPORTING = {
    r"vitest\b": f"--run --reporter=default --reporter=junit --outputFile={REPORT}",
    r"_?mocha\b": f"--no-bail --reporter xunit --reporter-option output={REPORT}",
    r"(node .*\bjest|jest|(react-scripts|craco) test)\b": (
        f"--watchAll=false --reporters=default --reporters={ROOT}/{helpers.FOLDER}/node/jest-reporter.cjs"
    ),
    r"bun test\b": f"--reporter=junit --reporter-outfile={REPORT}",
}
_NEEDS_A_BROWSER = re.compile(r"\b(playwright test|cypress|karma|ng test|wdio)\b")


def propose(project: Project) -> Proposal:
    manifest, manager, inner = project.json("package.json"), _manager(project), members(project)
    steps = {step: [f"patchkiln-node {step} {manager}"] for step in ("install", "lock", "rebuild")}
    policy = Proposal(
        "patchkiln/node", setup=steps["install"], prepare=steps["rebuild"], checks=checks(project, project)
    )
    # Also with no dependencies yet, since a batch may add the first.
    policy.setup_files = ["package.json" if inner else "/package.json"]
    policy.setup_files += [f"!/{folder}/" for folder in project.nested if inner and folder not in inner]
    policy.setup_files += [f"/{name}" for name in _SETTINGS if project.has(name)]
    policy.setup_files += [*filter(project.find, _YARN_FOLDERS), *_patches(project, manifest)]
    policy.setup_files += [f"/{path}" if project.has(path) else f"/{path}/package.json" for path in _linked(project)]
    if lock_file := _lock_file(project, manager):
        policy.lock, policy.lock_paths = steps["lock"], [f"/{lock_file}", *filter(project.find, _YARN_INSTALLED)]
        policy.setup_files += policy.lock_paths
    _add_toolchain(policy, project, manifest)

    scripts = _scripts(project)
    if "build" in scripts:
        policy.build = [f"{manager} run build"]
    elif builds := [folder for folder in inner if "build" in _scripts(project.at(folder))]:
        is_yarn_1 = manager == "yarn" and "__metadata" not in project.text("yarn.lock") and bool(builds)
        policy.build = [_BUILD_MEMBERS["npm" if is_yarn_1 else manager]]
    if policy.build and not policy.checks and not any(checks(project.at(folder), project) for folder in inner):
        policy.checks, policy.build = {"build": Check(run=policy.build[0])}, []
    # A script of several steps may be writing files, such as compiled ones, that the other checks would read.
    policy.parallel = not any(
        re.search(r"[;&|]", one.get("test", "") + one.get("lint", ""))
        or one.keys() & {"pretest", "posttest", "prelint"}
        for one in (scripts, *(_scripts(project.at(folder)) for folder in inner))
    )
    is_configured = project.upwards(*project.find("/.prettierrc*", "/prettier.config.*")) or dig(manifest, "prettier")
    if "prettier" in _dependencies(manifest) and (is_configured or "prettier" in " ".join(scripts.values())):
        policy.fix = [f"patchkiln-on-changed {_EXEC[manager]} prettier --write"]
        policy.fix_when = ["*.[jt]s", "*.[jt]sx", "*.[cm][jt]s"]

    versions = [
        version for one in (".", *inner) for version in _dependencies(project.json(f"{one}/package.json")).values()
    ]
    policy.todo += from_git_host(
        filter(re.compile(r"git(hub|lab)?[+:@]|bitbucket:|\w[\w.-]*/[\w.-]+(#.*)?$").match, versions)
    )
    if _NEEDS_A_BROWSER.search(scripts.get("test", "")):
        policy.todo.append("its `test` script needs a browser, which patchkiln/node lacks. Use an image of your own.")
    return policy


def checks(project: Project, workspace: Project) -> dict[str, Check]:
    manager, scripts, found = _manager(workspace), _scripts(project), {}
    if project is workspace and (inner := [_scripts(project.at(folder)) for folder in members(project)]):
        # Each member runs its own.
        passed_on = {name for name, script in scripts.items() if _FOR_EACH_MEMBER.search(script)}
        scripts = {
            name: script
            for name, script in scripts.items()
            if not (name in passed_on and any(name in one for one in inner))
        }
    if "lint" in scripts:
        found["lint"] = Check(run=f"{manager} run lint")
    if _needs_type_check(project, workspace):
        cache = f"$PATCHKILN_ENV/{'types' if project is workspace else digest(project.path)[:8]}.tsbuildinfo"
        tsc = f"{_EXEC[manager]} tsc --noEmit --incremental --tsBuildInfoFile {cache} --pretty false"
        found["types"] = Check(run=tsc, report="log")
    if ("test" in scripts or "test" not in _scripts(project)) and (
        tests := _tests(project, manager, scripts.get("test", ""))
    ):
        found["tests"] = tests
    return found


def members(project: Project) -> list[str]:
    listed = dig(project.json("package.json"), "workspaces") or []
    globs = list(listed.get("packages", ()) if isinstance(listed, dict) else listed)
    # This one key of the file is a plain list, in either of YAML's forms.
    if found := re.search(r"^packages:(.*(?:\n(?:[ \t#-].*)?)*)", project.text("pnpm-workspace.yaml"), re.M):
        globs = re.findall(r"[^\s\"',\[\]-][^\s\"',\]]*", re.sub(r"#.*", "", found[1]))
    return [folder for folder in project.folders_with("package.json", globs) if folder != "."]


def local_dependencies(project: Project) -> list[str]:
    return [path for path in _linked(project) if not project.has(path)]


def _linked(project: Project) -> list[str]:
    """The folders and archives that dependencies name by their paths."""
    found = [
        posixpath.normpath(f"{folder}/{version.partition(':')[2]}")
        for folder in (".", *members(project))
        for version in _dependencies(project.json(f"{folder}/package.json")).values()
        if version.startswith(("file:", "link:", "portal:"))
    ]
    return [path for path in dict.fromkeys(found) if path not in (".", *members(project))]


def _manager(project: Project) -> str:
    named = str(dig(project.json("package.json"), "packageManager")).partition("@")[0]
    by_files = (
        manager for name, manager in (_LOCK_FILES | {"pnpm-workspace.yaml": "pnpm"}).items() if project.has(name)
    )
    return named if named in _EXEC else next(by_files, "npm")


def _lock_file(project: Project, manager: str) -> str | None:
    return next((name for name, owner in _LOCK_FILES.items() if owner == manager and name in project.files), None)


def _scripts(project: Project) -> dict[str, str]:
    return _texts(dig(project.json("package.json"), "scripts"))


def _dependencies(manifest: Any) -> dict[str, str]:
    kinds = ("dependencies", "devDependencies", "optionalDependencies")
    return {name: version for kind in kinds for name, version in _texts(dig(manifest, kind)).items()}


def _texts(table: Any) -> dict[str, str]:
    return {key: value for key, value in table.items() if isinstance(value, str)} if isinstance(table, dict) else {}


def _patches(project: Project, manifest: Any) -> list[str]:
    """The folders of the patches that the package manager applies as it installs."""
    files = [*_texts(dig(manifest, "pnpm", "patchedDependencies") or dig(manifest, "patchedDependencies")).values()]
    files += re.findall(r""": +["']?([^\s"']+\.patch)\b""", project.text("pnpm-workspace.yaml"))
    files += re.findall(r"patch:[^\s\"]*#(?:~/)?([^\s\":]+\.patch)", project.text("package.json"))
    files = [path for path in map(posixpath.normpath, files) if not path.startswith(".yarn/patches/")]
    return list(dict.fromkeys(f"/{folder}/" if (folder := posixpath.dirname(path)) else f"/{path}" for path in files))


def _add_toolchain(policy: Proposal, project: Project, manifest: Any) -> None:
    file = project.upwards(".nvmrc", ".node-version", ".tool-versions")
    has_ceiling = not re.fullmatch(r"\*|>[^<]*", str(dig(manifest, "engines", "node") or "*"))
    if file or has_ceiling or dig(manifest, "volta", "node"):
        policy.setup.insert(0, "patchkiln-node toolchain")
        policy.setup_files += [f"/{file}"] if file else []


def _needs_type_check(project: Project, workspace: Project) -> bool:
    """Whether the project is in TypeScript, no script runs the compiler, and one run of it can check everything."""
    settings, scripts = project.text("tsconfig.json"), _scripts(project)
    has_compiler = any("typescript" in _dependencies(one.json("package.json")) for one in (project, workspace))
    is_run = any(re.search(r"\btsc\b", scripts.get(name, "")) for name in ("build", "lint", "pretest", "test"))
    is_shared = project is workspace and bool(members(project))  # the members extend it
    has_parts = re.search("references|emitDeclarationOnly", settings)
    return bool(settings) and has_compiler and not (is_run or is_shared or has_parts)


def _tests(project: Project, manager: str, script: str) -> Check | None:
    run = f"{manager} run test" if manager == "bun" else f"{manager} test"
    if not script or "no test specified" in script or script.startswith("echo"):
        files = project.find("test/**/*js", "*.test.*js", "/test.*js", "*.test.ts")
        sources = "".join(map(project.text, files))
        if "bun:test" in sources:
            script = run = "bun test"
        elif any(name.endswith("js") for name in files) and not re.search(r"vitest|jest|mocha", sources):
            script = "node --test"
        else:
            return None
    if re.search(r"[;&|]", script):  # options could not be told to the right command
        return Check(run=run)
    if re.match(r"node\b.* --test( |$)", script) and "--test-reporter" not in script:
        # Node takes options only before the first file name, where `npm test --` cannot put them.
        node = "yarn node" if manager == "yarn" else "node"
        return Check(run=script.replace("node", f"{node} {_NODE_REPORTERS}", 1), report="junit")
    for runner, options in _REPORTING.items():
        if re.match(_WRAPPERS.pattern + runner, script):
            return Check(run=f"{run}{' --' * (manager == 'npm')} {options}", report="junit")
    return Check(run=run)
