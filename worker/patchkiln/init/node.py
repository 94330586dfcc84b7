"""A policy for a Node project."""

import json
import re
from typing import Any

from patchkiln.config.policy import Check
from patchkiln.errors import ConfigError
from patchkiln.init.project import Project, dig
from patchkiln.init.proposal import REPORT, Proposal

MARKERS = ("/package.json",)

_QUIET = "--ignore-scripts --no-audit --no-fund"  # install scripts may need the source, so they wait for `prepare`
# By lock file: how to install from it, and how to bring it up to date.
_MANAGERS = {
    "package-lock.json": (f"npm ci {_QUIET}", f"npm install --package-lock-only {_QUIET}"),
    "npm-shrinkwrap.json": (f"npm ci {_QUIET}", f"npm install --package-lock-only {_QUIET}"),
    "pnpm-lock.yaml": (
        "npx --yes pnpm install --frozen-lockfile --ignore-scripts",
        "npx --yes pnpm install --lockfile-only --no-frozen-lockfile --ignore-scripts",
    ),
    "yarn.lock": (
        "npx --yes yarn install --frozen-lockfile --ignore-scripts",
        "npx --yes yarn install --ignore-scripts",
    ),
}
_TSC = "npx --no -- tsc --noEmit --incremental --tsBuildInfoFile $PATCHKILN_ENV/types.tsbuildinfo --pretty false"
_NODE_REPORTERS = (
    "--test-reporter=spec --test-reporter-destination=stdout "
    f"--test-reporter=junit --test-reporter-destination={REPORT}"
)
# By default jest-junit leaves out a file that did not load, does not say which file a test is in, and writes a todo
# like a test that passed. It takes a test's further properties from a script.
_JEST_STATUS = "echo 'module.exports = ({status}) => ({status})' >/tmp/jest-status.cjs"
_JEST_JUNIT = {
    "JEST_JUNIT_REPORT_TEST_SUITE_ERRORS": "true",
    "JEST_JUNIT_ADD_FILE_ATTRIBUTE": "true",
    "JEST_JUNIT_CLASSNAME": "{classname}",
    "JEST_JUNIT_TITLE": "{title}",
    "JEST_JUNIT_ANCESTOR_SEPARATOR": " > ",
    "JEST_JUNIT_TEST_CASE_PROPERTIES_DIR": "/tmp",
    "JEST_JUNIT_TEST_CASE_PROPERTIES_JSON_FILE": "jest-status.cjs",
}


def propose(project: Project) -> Proposal:
    try:
        manifest = json.loads(project.text("package.json"))
    except ValueError as error:
        raise ConfigError(f"package.json is not valid JSON: {error}") from None
    scripts = dig(manifest, "scripts") or {}
    policy = Proposal("patchkiln/node")
    has_workspaces = dig(manifest, "workspaces") or project.has("pnpm-workspace.yaml")
    # Also with no dependencies yet, since a batch may add the first.
    policy.setup_files = ["package.json" if has_workspaces else "/package.json"]
    policy.setup_files += [f"/{name}" for name in project.find("/.npmrc", "/pnpm-workspace.yaml")]
    policy.setup = [f"npm install --no-package-lock {_QUIET}"]
    policy.prepare = ["npm rebuild"]
    if lock_file := next(filter(project.has, _MANAGERS), None):
        install, update = _MANAGERS[lock_file]
        policy.setup_files.append(f"/{lock_file}")
        policy.setup, policy.lock, policy.lock_paths = [install], [update], [f"/{lock_file}"]
    if "build" in scripts:
        policy.build = ["npm run build"]
    if "lint" in scripts:
        policy.checks["lint"] = Check(run="npm run lint")
    if _needs_type_check(project, manifest, scripts):
        policy.checks["types"] = Check(run=_TSC, report="log")
    # A script of several steps may be writing files, such as compiled ones, that the other checks would read.
    steps = "".join(scripts.get(name, "") for name in ("test", "lint"))
    policy.parallel = not (re.search(r"[;&|]", steps) or scripts.keys() & {"pretest", "posttest", "prelint"})
    if tests := _tests(project, manifest, scripts.get("test", "")):
        policy.checks["tests"] = tests
        if _JEST_STATUS in tests.run:
            policy.env |= _JEST_JUNIT
        elif tests.report is None and scripts.get("test", "").startswith("jest"):
            policy.todo.append("add jest-junit to devDependencies and run `init` again, so that tests are told apart.")
    return policy


def _needs_type_check(project: Project, manifest: Any, scripts: dict[str, str]) -> bool:
    """Whether the project is in TypeScript, no script runs the compiler, and one run of it can check everything."""
    settings = project.text("tsconfig.json")
    has_compiler = any(dig(manifest, kind, "typescript") for kind in ("dependencies", "devDependencies"))
    is_run = any(re.search(r"\btsc\b", scripts.get(name, "")) for name in ("build", "lint", "pretest", "test"))
    return bool(settings) and has_compiler and not is_run and not re.search("references|emitDeclarationOnly", settings)


def _tests(project: Project, manifest: Any, script: str) -> Check | None:
    if not script or "no test specified" in script:
        if not project.find("test/**/*js", "*.test.*js", "/test.*js"):
            return None
        script = "node --test"
    if re.search(r"[;&|]", script):  # options could not be told to the right command
        return Check(run="npm test")
    if re.match(r"node\b.* --test( |$)", script) and "--test-reporter" not in script:
        # Node takes options only before the first file name, where `npm test --` cannot put them.
        return Check(run=script.replace("node", f"node {_NODE_REPORTERS}", 1), report="junit")
    if script.startswith("vitest"):
        return Check(run=f"npm test -- --run --reporter=default --reporter=junit --outputFile={REPORT}", report="junit")
    if script.startswith("mocha"):  # the last --bail and the last --reporter win
        return Check(run=f"npm test -- --no-bail --reporter xunit --reporter-option output={REPORT}", report="junit")
    if script.startswith("jest") and dig(manifest, "devDependencies", "jest-junit"):
        run = f"JEST_JUNIT_OUTPUT_FILE={REPORT} npm test -- --reporters=default --reporters=jest-junit"
        return Check(run=f"{_JEST_STATUS} && {run}", report="junit")
    return Check(run="npm test")
