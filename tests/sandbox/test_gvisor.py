"""Sandboxes under gVisor. They need an engine that has it, as docs/images.md describes: `make test-gvisor`."""

from contextlib import closing

import pytest

from patchkiln_sandbox.api import Command, Egress, Spec
from tests.sandbox.egress_support import serve
from tests.sandbox.support import BASE_FILES, covers, run, sh, tar, temporary_docker

pytestmark = [pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def gvisor(tmp_path_factory):
    with temporary_docker(tmp_path_factory.mktemp("data"), copy_on_write=True) as backend:
        yield backend


def test_commands_and_pytest_run(gvisor):
    image = gvisor.pin(None)
    files = BASE_FILES | {"repo/test_a.py": "def test_good(): pass\ndef test_bad(): assert False\n"}
    gvisor.build_layer("base", Spec(image, runtime="runsc"), lambda sandbox: sandbox.write(tar(files)))
    sandbox = gvisor.open(Spec(image, ("base",), runtime="runsc"))
    assert "gVisor" in sh(sandbox, "dmesg")
    assert sh(sandbox, 'id -un; echo "$TEXT"; cat top.txt; rm gone.txt', env={"TEXT": "a'b"}) == "kiln\na'b\ntop"
    assert covers(sandbox.changed(), "repo/gone.txt")
    outcomes = sandbox.run([Command("exit 7"), Command("sleep 600"), Command("sleep 600", timeout=1)])
    assert [(o.ending, o.exit_code) for o in outcomes] == [("exited", 7), ("aborted", None), ("timed_out", None)]
    assert sandbox.read(["repo/top.txt"], 9)["repo/top.txt"][1] == b"top"
    assert sh(sandbox, "ls src/pkg").split() == ["one.py", "two.py"]
    tested = run(sandbox, "pytest -q")
    assert (tested.exit_code, "1 failed, 1 passed" in tested.log) == (1, True), tested.log


def test_a_step_with_egress_reaches_its_proxy(gvisor):
    spec = Spec(gvisor.pin(None), runtime="runsc", egress=Egress(private=("127.0.0.1",)))
    with serve("127.0.0.1") as server, closing(gvisor.open(spec)) as sandbox:
        sh(sandbox, f"python -c \"import urllib.request as r; r.urlopen('http://{server.at}/')\"")
    assert server.seen == [("GET", "/", None)]
