"""The Docker backend, seen from the engine's side."""

import json
import select
import shutil
import socket
import socketserver
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Event, Thread

import docker
import pytest

from patchkiln_sandbox.api import Command, Limits, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.docker.backend import DockerBackend
from patchkiln_sandbox.docker.engine import Engine
from tests.sandbox.support import BASE_FILES, made, run, sh, tar

pytestmark = pytest.mark.docker


def test_the_engine_holds_no_secret_log_or_path_of_ours(docker_backend, engine, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": {"httpProxy": "http://hunter2@x"}}}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    backend = docker_backend()
    sandbox = backend.open(Spec(backend.pin(None), limits=Limits(cpus=0.5)))
    assert backend.diagnose()[-1] == ("Copy-on-write", True, "in use")
    assert [outcome.ok for outcome in sandbox.run([Command("env", env={"TOKEN": "hunter2"})] * 2)] == [True, True]
    assert sh(sandbox, "cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; true").split()[0] == "50000"

    about = engine.inspect_container(sandbox.container.id)
    assert "hunter2" not in json.dumps(about)
    assert not about["LogPath"]
    assert all(mount["Source"].startswith(engine.info()["DockerRootDir"]) for mount in about["Mounts"])

    backend.close()
    assert made(engine, tmp_path / "data") == made(engine, tmp_path / "data", "patchkiln=tools")


@pytest.mark.parametrize("tools", ["gnu", "busybox"])
def test_an_image_needs_only_sh_and_tar_and_has_no_say(make_image, docker_backend, engine, tools):
    if tools == "gnu":
        programs = {"bin/sh": shutil.which("sh"), "bin/tar": shutil.which("tar")}
    elif busybox := shutil.which("busybox"):
        programs = {f"bin/{name}": busybox for name in ("sh", "tar", "head", "rm")}
    else:
        pytest.skip("busybox is not installed")
    settings = ['ENTRYPOINT ["/no"]', "USER nobody", "WORKDIR /no", "VOLUME /data /tmp", "HEALTHCHECK CMD /no"]
    name = make_image(programs | {"data/shipped": programs["bin/sh"]}, *settings)
    backend = docker_backend(copy_on_write=True)
    image = backend.pin(name)
    backend.build_layer("base", Spec(image), lambda sandbox: sandbox.write(tar(BASE_FILES)))

    for _ in range(2):
        with closing(backend.open(Spec(image, ("base",)))) as sandbox:
            sandbox.write(tar({"repo/a/new": "new"}), ["repo/src"])
            assert sh(sandbox, "[ ! -e src ] && [ -s /data/shipped ] && echo >/tmp/x >>top.txt && ./tool") == "tool ran"
            assert "Read-only" in run(sandbox, "echo >/data/x").log
            assert sandbox.changed() == {"repo/a/new", "repo/src", "repo/top.txt"}
            assert sandbox.read(["repo/top.txt"], 9)["repo/top.txt"][1] == b"top\n"
            assert "Health" not in engine.inspect_container(sandbox.container.id)["State"]


def test_what_is_missing_is_named(make_image, docker_backend, monkeypatch, tmp_path):
    backend = docker_backend(copy_on_write=False)
    with pytest.raises(SandboxUnavailable, match=r"own are .*patchkiln/python"):
        backend.pin("patchkiln/no-such-image")
    with pytest.raises(SandboxUnavailable, match="has no tar"):
        backend.open(Spec(backend.pin(make_image({"bin/sh": shutil.which("sh")}))))
    with pytest.raises(SandboxUnavailable, match="no runtime 'absent'"):
        backend.open(Spec(backend.pin(None), runtime="absent"))
    with monkeypatch.context() as patch, pytest.raises(SandboxUnavailable, match="No Docker engine"):
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
        DockerBackend(tmp_path)


def test_a_limit_that_the_engine_drops_is_an_error(docker_backend, engine, monkeypatch, tmp_path):
    create = docker.APIClient.create_container_from_config
    warning = {"Warnings": ["Your kernel does not support PIDs limit capabilities. PIDs limit discarded."]}
    monkeypatch.setattr(docker.APIClient, "create_container_from_config", lambda *args: create(*args) | warning)
    backend = docker_backend()
    with pytest.raises(SandboxUnavailable, match="PIDs limit discarded"):
        backend.open(Spec(backend.pin(None)))
    assert made(engine, tmp_path / "data") == []
    assert [what for what, ok, _ in backend.diagnose() if not ok] == ["Sandbox"]


def test_an_engine_that_cannot_mount_an_overlay_gets_a_plain_copy(docker_backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("patchkiln_sandbox.docker.launcher.OVERLAY_FEATURES", "no-such-feature")
        first = docker_backend()
        first.build_layer("base", Spec(first.pin(None)), lambda sandbox: sandbox.write(tar(BASE_FILES)))
    later = docker_backend()  # the answer is kept
    assert later.has_layer("base")
    findings = later.diagnose()
    assert all(ok for _, ok, _ in findings)
    assert "copies the whole tree" in findings[-1][2]


def test_a_first_job_makes_no_more_containers_than_it_needs(docker_backend, monkeypatch):
    kinds, create = [], Engine.create_container

    def record(engine, kind, *args, **config):
        kinds.append(kind)
        return create(engine, kind, *args, **config)

    monkeypatch.setattr(Engine, "create_container", record)
    backend = docker_backend()
    image = backend.pin(None)
    backend.build_layer("base", Spec(image), lambda sandbox: sandbox.write(tar(BASE_FILES)))
    assert sh(backend.open(Spec(image, ("base",))), "cat top.txt") == "top"
    assert Counter(kinds) == {"keeper": 1, "loader": 2, "sandbox": 3}  # the builder, the copier and the job's own


def test_pin_follows_a_tag(make_image, docker_backend, engine):
    backend = docker_backend()
    name, other = (make_image({path: shutil.which("sh")}) for path in "ab")
    before = backend.pin(name)
    engine.tag(other, name)
    assert backend.pin(name) == backend.pin(other) != before
    engine.remove_image(before)


def test_a_container_that_is_removed_mid_run_is_a_fault(backends, engine):
    backend = backends("docker-plain")
    for first in ("true", "sleep 600"):
        sandbox, begun = backend.open(Spec(backend.pin(None))), Event()
        commands = [Command(first), Command("echo; sleep 600", on_output=lambda _, begun=begun: begun.set())]
        with ThreadPoolExecutor() as threads:
            running = threads.submit(sandbox.run, commands)
            assert begun.wait(30)
            engine.remove_container(sandbox.container.id, force=True)
            with pytest.raises(SandboxError):
                running.result(30)


class Relay(socketserver.ThreadingUnixStreamServer):
    """Stands between a backend and the engine, and can go silent or cut what is open."""

    daemon_threads = True

    def __init__(self, path, engine_path):
        super().__init__(str(path), None)
        self.engine_path, self.clients, self.flowing = engine_path, [], Event()
        self.flowing.set()

    def finish_request(self, client, _):
        self.clients.append(client)
        with socket.socket(socket.AF_UNIX) as engine, suppress(OSError):
            engine.connect(self.engine_path)
            while True:
                source = select.select([client, engine], [], [])[0][0]
                self.flowing.wait()
                if not (data := source.recv(1 << 16)):
                    return
                (engine if source is client else client).sendall(data)

    def cut(self):
        for client in self.clients:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(engine, monkeypatch):
    if engine.base_url != "http+docker://localhost":
        pytest.skip("the engine is not on a unix socket")
    path = engine.get_adapter(engine.base_url).socket_path
    with tempfile.TemporaryDirectory() as folder, Relay(f"{folder}/socket", path) as relay:
        Thread(target=relay.serve_forever, args=(0.05,)).start()
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        yield relay
        relay.shutdown()


@pytest.mark.extended
def test_a_cut_stream_or_a_frozen_engine_is_a_fault(relay, docker_backend, monkeypatch):
    backend = docker_backend(copy_on_write=False)
    cut, frozen = (backend.open(Spec(backend.pin(None))) for _ in range(2))
    relay.flowing.clear()
    with monkeypatch.context() as patch:
        patch.setattr(backend._engine.api, "timeout", 0.2)
        patch.setattr("patchkiln_sandbox.docker.engine.TIMEOUT", 0.2)
        try:
            with pytest.raises(SandboxError):
                run(frozen, "true", timeout=0.1)
            with pytest.raises(OSError, match="timed out"):
                cut.container.start(":")  # the client gives an attach no time limit of its own
        finally:
            relay.flowing.set()
    with pytest.raises(SandboxError):
        run(cut, "echo; sleep 5", on_output=lambda _: relay.cut())


@pytest.mark.parametrize(("changes", "is_copied"), [((), True), (("VOLUME /usr/data",), False)])
def test_a_copy_of_the_images_programs_looks_like_the_image(
    make_image, docker_backend, monkeypatch, changes, is_copied
):
    programs = {"bin/sh": "/bin/sh", "bin/tar": "/bin/tar", "usr/bin/stat": "/usr/bin/stat"}
    backend = docker_backend()
    image = backend.pin(make_image(programs, *changes))
    info = docker.APIClient.info
    monkeypatch.setattr(docker.APIClient, "info", lambda api: info(api) | {"Driver": "fuse-overlayfs"})

    def look():
        with closing(backend.open(Spec(image))) as sandbox:
            files = run(sandbox, "/usr/bin/stat -c '%n %a %u %s %y' /usr/bin/*; ! (: > /usr/bin/new) 2> /dev/null")
            mounts = run(sandbox, "while read -r _ folder _; do echo $folder; done < /proc/mounts")
        assert files.ok
        return files.log, "/usr" in mounts.log.split()

    before, _ = look()
    backend.cache_image(image)

    assert look() == (before, is_copied)
