"""Building, stacking and dropping layers, on every backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from patchkiln_sandbox.api import UID, Limits, SandboxError, Spec
from tests.sandbox.support import MIB, MTIME, also_plain, covers, run, sh, tar


@also_plain
def test_the_folders_exist_with_no_layers(open_sandbox):
    assert sh(open_sandbox(layers=()), "touch /kiln/repo/a /kiln/env/a; ls /kiln").split() == ["env", "repo"]


@also_plain
def test_a_layer_keeps_what_its_build_did(backend, image, open_sandbox):
    def build(sandbox):
        sandbox.write(tar({"repo/written": "written"}), ["repo/quiet"])
        script = "rm gone.txt; rm -r src/pkg; mkdir src/pkg; echo >src/pkg/new; mv a moved; ln -s top.txt link"
        sh(sandbox, f"{script}; touch -d @{MTIME}.25 ../env/built; touch /tmp/lost", env={"TOKEN": "hunter2"})

    backend.build_layer("second", Spec(image, ("base",)), build)
    sandbox = open_sandbox(layers=("base", "second"))
    assert sh(sandbox, "find . /tmp ! -type d | LC_ALL=C sort").split() == [
        f"./{name}" for name in ("b/same.txt", "link", "moved/same.txt", "src/pkg/new", "tool", "top.txt", "written")
    ]
    assert sh(sandbox, "stat -c '%u %.2Y' top.txt written ../env/built").splitlines() == [
        f"{UID} {MTIME}.{fraction}" for fraction in ("00", "00", "25")
    ]
    assert "hunter2" not in run(sandbox, "env; grep -r hunter2 /kiln").log
    sh(sandbox, "echo >>moved/same.txt; rm -r b")
    assert all(covers(sandbox.changed(), f"repo/{folder}/same.txt") for folder in ("moved", "b"))


def test_a_failed_build_keeps_nothing(backend, image):
    with pytest.raises(ZeroDivisionError):
        backend.build_layer("failed", Spec(image), lambda sandbox: 1 / 0)
    assert not backend.has_layer("failed")
    with pytest.raises(SandboxError):
        backend.open(Spec(image, ("failed",)))


def test_a_build_has_the_limits_of_its_spec(backend, image):
    def build(sandbox):
        sh(sandbox, "for i in 1 2 3 4 5 6; do head -c 1M /dev/zero >$i || exit; done")

    with pytest.raises(AssertionError, match="No space left"):
        backend.build_layer("large", Spec(image, limits=Limits(disk_bytes=4 * MIB)), build)


@also_plain
def test_callers_share_one_build_and_a_dropped_layer_serves_to_the_end(backend, image, open_sandbox):
    builds = []

    def build(sandbox):
        builds.append(sandbox)
        sandbox.write(tar({f"repo/{number}": bytes(MIB) for number in range(6)}))

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: backend.build_layer("shared", Spec(image), build), range(3)))
    assert len(builds) == 1
    assert backend.has_layer("shared")

    sandbox = open_sandbox(layers=("shared",), disk_bytes=4 * MIB)  # less than the layer
    backend.drop_layer("shared")
    assert not backend.has_layer("shared")
    assert sh(sandbox, "cat * | wc -c") == str(6 * MIB)
