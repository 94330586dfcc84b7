"""Run real test runners and linters on the projects in samples/, or replay what they wrote to recorded/.

To record again: `python -m tests.gate.real_tools [NAME]...`
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

from patchkiln import helpers
from patchkiln.gate.formats import parse_report
from patchkiln.gate.report import Report
from patchkiln.init import propose
from patchkiln_sandbox.docker.recipes import PROJECT
from tests.extra_images import build_image

SAMPLES = Path(__file__).with_name("samples")
RECORDED = Path(__file__).with_name("recorded")
TOOLS_IMAGE = "patchkiln/test-reporters"
# Debian has no jest-junit. This names a node_modules folder that holds it.
JEST_JUNIT = os.environ.get("JEST_JUNIT_MODULES")


class Run(NamedTuple):
    project: str
    command: str  # "{init}" stands for the command that `patchkiln init` gives the project's tests
    kind: str = "junit"
    image: str = TOOLS_IMAGE

    def expanded(self) -> str:
        if "{init}" not in self.command:
            return self.command
        policy = tomllib.loads(propose(SAMPLES / self.project))
        return self.command.replace("{init}", policy["checks"]["tests"]["run"])


_PYTEST = "python -m pytest -q --junitxml=$PATCHKILN_REPORT"
_XMLRUNNER = "python -m xmlrunner -o $PATCHKILN_REPORT"
_CMAKE = "cmake -B build >/dev/null && cd build &&"
_GOTESTSUM = "gotestsum --junitfile $PATCHKILN_REPORT"
# Debian's Node comes without npm, which would only pass the options on.
_NPM = 'npm() { shift 2; %s "$@"; };'
# jest-junit, set up to say all that it can. It takes a test's further properties from a script.
_JEST = (
    "echo 'module.exports = ({status}) => ({status})' >/tmp/status.cjs &&"
    " JEST_JUNIT_REPORT_TEST_SUITE_ERRORS=true JEST_JUNIT_ADD_FILE_ATTRIBUTE=true JEST_JUNIT_CLASSNAME={classname}"
    " JEST_JUNIT_TITLE={title} JEST_JUNIT_ANCESTOR_SEPARATOR=' > ' JEST_JUNIT_TEST_CASE_PROPERTIES_DIR=/tmp"
    " JEST_JUNIT_TEST_CASE_PROPERTIES_JSON_FILE=status.cjs JEST_JUNIT_OUTPUT_FILE=$PATCHKILN_REPORT"
    " jest --reporters=default --reporters=jest-junit"
)
_MAVEN = "cp -RL /usr/share/maven-repo /tmp/m2 && mvn -B -o -q -Dmaven.repo.local=/tmp/m2 test"
_COLLECT = "cp -R target/surefire-reports $PATCHKILN_REPORT"
_NO_CAPS = "--max-same-issues=0 --max-issues-per-linter=0"

RUNS = {
    "pytest": Run("pytest", _PYTEST),
    "pytest-xdist": Run("pytest", f"{_PYTEST} -n 2"),
    "pytest-no-summary": Run("pytest", f"{_PYTEST} -rs"),
    "unittest": Run("unittest", f"{_XMLRUNNER} test_cart"),
    "unittest-class": Run("unittest", f"{_XMLRUNNER} broken_class"),
    "unittest-import": Run("unittest", f"{_XMLRUNNER} broken_import"),
    "jest": Run("jest", f"rm broken.test.js; {_JEST}"),
    "jest-broken": Run("jest", f"rm b.test.js; {_JEST}"),
    "jest-defaults": Run(
        "jest", "JEST_JUNIT_OUTPUT_FILE=$PATCHKILN_REPORT jest --reporters=default --reporters=jest-junit"
    ),
    "mocha": Run("mocha", f"{_NPM % 'mocha'} {{init}}"),
    "mocha-hook": Run("mocha", f"{_NPM % 'mocha'} {{init}} hook.js"),
    "node": Run("node", "{init}", image="patchkiln/node"),
    "node-broken": Run("node", "{init} broken.js", image="patchkiln/node"),
    "node-hook": Run("node", "{init} hook.js", image="patchkiln/node"),
    "node-describe": Run("node", "{init} describe.js", image="patchkiln/node"),
    "ctest": Run("cmake", f"{_CMAKE} ctest --repeat until-pass:2 --output-junit $PATCHKILN_REPORT"),
    "googletest": Run(
        "cmake", f"{_CMAKE} make -s && ./cart --gtest_filter='Cart.*' --gtest_output=xml:$PATCHKILN_REPORT"
    ),
    "googletest-suite": Run(
        "cmake", f"{_CMAKE} make -s && ./cart --gtest_filter='Stock.*' --gtest_output=xml:$PATCHKILN_REPORT"
    ),
    "gotestsum-rerun": Run("go", f"{_GOTESTSUM} --rerun-fails --packages ./cart"),
    "gotestsum-count": Run("go", f"{_GOTESTSUM} -- -count=2 ./cart"),
    "gotestsum-broken": Run("go", "rm -r importer many unchecked warned; {init}"),
    "nextest": Run("rust", "/helpers/bin/{init}", image="patchkiln/rust"),
    "surefire": Run(
        "maven",
        f"{_MAVEN} -Dsurefire.rerunFailingTestsCount=1 -Dtest=CartTest; {_COLLECT}",
    ),
    "surefire-class": Run("maven", f"{_MAVEN}; {_COLLECT}"),
    "bats": Run("bats", "bats --formatter junit . >$PATCHKILN_REPORT"),
    "go-vet": Run("go", "go vet ./warned", "log"),
    "go-vet-broken": Run("go", "go vet ./warned ./broken", "log"),
    "go-build": Run("go", "go build ./many", "log"),
    "go-vet-imported": Run("go", "go vet ./importer", "log"),
    "golangci-lint": Run("go", "golangci-lint run ./unchecked", "log"),
    "golangci-lint-all": Run("go", f"golangci-lint run {_NO_CAPS} ./unchecked", "log"),
    "golangci-lint-sarif": Run("go", "golangci-lint run --output.sarif.path=$PATCHKILN_REPORT ./unchecked", "sarif"),
    "golangci-lint-broken": Run("go", "golangci-lint run ./broken", "log"),
    "clang": Run("compilers", "clang -fsyntax-only -ferror-limit=2 cart.c", "log"),
    "gcc": Run("compilers", "gcc -fsyntax-only -fmax-errors=2 cart.c", "log"),
    "gcc-all": Run("compilers", "gcc -fsyntax-only cart.c", "log"),
    "gcc-fatal": Run("compilers", "gcc -fsyntax-only header.c", "log"),
    "javac": Run("compilers", "javac -Xmaxerrs 2 Cart.java", "log"),
    "mypy": Run("compilers", "python -m mypy --soft-error-limit 1 cart.py stock.py", "log"),
    "tsc": Run("compilers", "tsc --noEmit cart.ts", "log"),
    "tsc-pretty": Run("compilers", "tsc --noEmit --pretty cart.ts", "log"),
    "tsc-syntax": Run("compilers", "tsc --noEmit cart.ts syntax.ts", "log"),
}


@functools.cache
def _build_tools_image() -> None:
    build_image(TOOLS_IMAGE, SAMPLES / "Dockerfile", PROJECT / "worker/patchkiln/helpers/conda/install.py")


@functools.cache
def _go_cache() -> tempfile.TemporaryDirectory[str]:
    """Shared by the runs, since each would take half a minute to compile Go's standard library."""
    return tempfile.TemporaryDirectory()


def record(name: str, folder: Path) -> None:
    """Run one tool, and leave its `log` and its `report`, a file or a folder, in `folder`."""
    run = RUNS[name]
    if run.image == TOOLS_IMAGE:
        _build_tools_image()
    command = ["docker", "run", "--rm", "--pull=never", "--network=none", "--hostname=sandbox", "--entrypoint=sh"]
    command += [f"--user={os.getuid()}", "--tmpfs=/kiln:exec,mode=1777", "-e", "HOME=/tmp"]
    command += ["-v", f"{SAMPLES / run.project}:/sample:ro", "-v", f"{folder}:/out"]
    command += ["-v", f"{_go_cache().name}:/cache", "-e", "GOCACHE=/cache"]
    command += ["-v", f"{Path(helpers.__file__).parent}:/helpers:ro"]
    if JEST_JUNIT:
        command += ["-v", f"{JEST_JUNIT}:/node_modules:ro"]
    command += ["-e", "PATCHKILN_REPORT=/out/report", "-e", f"CHECK={run.expanded()}", run.image]
    script = 'cp -R /sample /kiln/repo && cd /kiln/repo && { sh -c "$CHECK" >/out/log 2>&1 || true; }'
    subprocess.run([*command, "-c", script], check=True)


def replay(name: str, folder: Path) -> Report:
    report = folder / "report"
    files = {"": report.read_bytes()} if report.is_file() else {f.name: f.read_bytes() for f in report.glob("*")}
    run, log = RUNS[name], (folder / "log").read_text()
    return parse_report(run.kind, files, root="/kiln/repo", cwd=".", log=log, command=run.expanded())


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        shutil.rmtree(RECORDED / name, ignore_errors=True)
        (RECORDED / name).mkdir(parents=True)
        record(name, RECORDED / name)
        for file in (RECORDED / name).glob("report/*"):  # Surefire lists the Java machine's settings
            file.write_text(re.sub(r"(?s)<properties>.*?</properties>", "", file.read_text()))
