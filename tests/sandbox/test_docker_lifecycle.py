"""The pool, and that everything made is removed."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import Queue
from threading import Event

import pytest

from patchkiln_sandbox.api import Limits, Spec
from patchkiln_sandbox.docker import pool
from patchkiln_sandbox.docker.engine import INSTALLATION
from patchkiln_sandbox.owner import installation_id
from tests.sandbox.support import made, sh, tar
from tests.support import until

pytestmark = pytest.mark.docker

BUILDER = """
import os, sys, pathlib
from patchkiln_sandbox.api import Command, Egress, Spec
from patchkiln_sandbox.docker.backend import DockerBackend

backend = DockerBackend(pathlib.Path(sys.argv[1]), copy_on_write=True)
command = Command("echo; sleep 600", on_output=lambda data: os.write(1, data))
spec = Spec(backend.pin(None), egress=Egress() if sys.argv[2] == "online" else None)
backend.build_layer("unfinished", spec, lambda sandbox: sandbox.run([command]))
"""


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def running(engine, data_dir):
    def running(*labels):
        filters = {"label": [f"{INSTALLATION}={installation_id(data_dir)}", *labels]}
        return [container["Id"] for container in engine.containers(filters=filters)]

    return running


def use(backend, spec):
    with closing(backend.open(spec)) as sandbox:
        sh(sandbox, "true")
    return sandbox


@pytest.mark.extended
def test_the_pool_follows_demand_and_replaces_the_dead(docker_backend, engine, running):
    backend = docker_backend(pool_size=1, copy_on_write=True)
    spec = Spec(backend.pin(None))
    assert not use(backend, spec).warm
    settle(backend)
    used = use(backend, spec)
    assert used.warm
    until(lambda: used.container.id not in running() and running("patchkiln=sandbox"))
    settle(backend)

    for container in running():  # the spare and the keepers
        engine.remove_container(container, force=True)
    assert not use(backend, spec).warm
    backend.retire(spec)
    until(lambda: not running("patchkiln=sandbox"))


def test_no_sandbox_is_replaced_or_removed_between_those_of_one_job(docker_backend, running):
    backend = docker_backend(pool_size=2)
    spec = Spec(backend.pin(None))
    backend.start_ahead(spec)
    with backend.one_job():
        used = use(backend, spec)
        assert backend._pool._used == [used]
        assert not backend._pool._spares[-1].wanted.is_set()
    settle(backend)
    until(lambda: used.container.id not in running() and len(running("patchkiln=sandbox")) == 2)


def settle(backend):
    for spare in backend._pool._spares:
        spare.sandbox.result()


@pytest.mark.extended
def test_spares_are_capped_and_expire(docker_backend, running, monkeypatch):
    monkeypatch.setattr(pool, "SPECS", 1)
    backend = docker_backend(pool_size=1, copy_on_write=False)
    first, second = (Spec(backend.pin(None), limits=Limits(processes=count)) for count in (50, 51))
    use(backend, first), use(backend, second), settle(backend)
    assert not use(backend, first).warm
    backend.close()
    assert running() == []

    backend = docker_backend(pool_size=1, pool_idle=0.5, copy_on_write=True)
    use(backend, first)
    until(lambda: not running())


@pytest.mark.parametrize(("network", "lose_data_dir"), [("online", False), ("offline", True)])
def test_a_killed_owners_things_are_swept(
    docker_backend, backends, shared_sandbox, engine, data_dir, running, network, lose_data_dir
):
    ours = docker_backend(copy_on_write=False)
    live = [ours.open(Spec(ours.pin(None))), shared_sandbox(backends("docker"))]  # the second is another installation's
    kept = made(engine, data_dir)
    with subprocess.Popen([sys.executable, "-c", BUILDER, data_dir, network], stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline() == b"\n"
            before = made(engine, data_dir)
            ours.sweep(1 << 40)
            assert sorted(made(engine, data_dir)) == sorted(before)
        finally:
            owner.kill()
    until(lambda: running() == [live[0].container.id])  # with no help

    if lose_data_dir:
        shutil.rmtree(data_dir)
    docker_backend().sweep(1 << 40)
    assert sorted(made(engine, data_dir)) == sorted(kept)
    assert [sh(sandbox, "echo well") for sandbox in live] == ["well", "well"]


@pytest.mark.extended
def test_layers_are_evicted_by_use_and_missed_when_removed(docker_backend, engine, data_dir):
    backend = docker_backend(copy_on_write=True)
    image = backend.pin(None)
    for key, below in {"old": (), "new": (), "top": ("old",)}.items():
        backend.build_layer(key, Spec(image, below), lambda sandbox: sandbox.write(tar({"env/data": bytes(4 << 20)})))
    backend.close()

    backend = docker_backend(copy_on_write=True)
    assert backend.has_layer("new")
    backend.sweep(11 << 20)
    assert [backend.has_layer(key) for key in ("old", "new", "top")] == [False, True, False]

    for volume in made(engine, data_dir):
        engine.remove_volume(volume)
    assert not backend.has_layer("new")
    use(backend, Spec(image))


def test_volumes_that_an_earlier_release_left_are_swept(docker_backend, engine, data_dir):
    """The labels and the record are spelled out, since they are a stored format."""

    def leave(kind, labels):
        owner = {"patchkiln": kind, "patchkiln.installation": installation_id(data_dir), "patchkiln.owner": "dead"}
        return engine.create_volume(labels=owner | labels)["Name"]

    recorded = leave("kit", {"patchkiln.entry": "recorded"})
    leave("layer", {"patchkiln.entry": "unrecorded"})
    leave("scratch", {})
    record = data_dir / "docker/entries/recorded"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps({"volumes": {"": [recorded, "/somewhere"]}, "size": 10, "below": {}}))

    backend = docker_backend()
    backend.sweep(10)
    assert made(engine, data_dir) == [recorded]
    backend.sweep(9)
    assert made(engine, data_dir) == []


@pytest.mark.extended
def test_spares_start_one_at_a_time_unless_a_job_waits_for_one(docker_backend, monkeypatch):
    backend = docker_backend(pool_size=2)
    first, second = Spec(backend.pin(None)), Spec(backend.pin(None), limits=Limits(processes=500))
    begun, go_on, launch = Queue(), Event(), backend._launch

    def held_launch(spec, overlay):
        begun.put(spec)
        assert spec == second or go_on.wait(120)
        return launch(spec, overlay)

    monkeypatch.setattr(backend, "_launch", held_launch)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(backend.start_ahead, first)
        assert begun.get(timeout=120) == first
        threads.submit(backend.start_ahead, second)
        until(lambda: len(backend._pool._spares) == 4)
        backend.open(second).close()
        assert (begun.get_nowait(), begun.empty()) == (second, True)
        go_on.set()
