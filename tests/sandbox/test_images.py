"""Building Patchkiln's own images. The recipes here are tiny, and start from an image that holds only a shell."""

import logging
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import docker
import pytest
from docker.errors import NotFound

from patchkiln_sandbox.api import SandboxError, SandboxUnavailable
from patchkiln_sandbox.docker import images
from patchkiln_sandbox.docker.images import Images
from patchkiln_sandbox.docker.recipes import RECIPES, Recipes
from tests.cluster import PATCHKILN
from tests.support import free_port

pytestmark = pytest.mark.docker

SECRETS = ("pass-word", "path-token", "proxy-word", "private-key")


class Project:
    """Recipes under names of one test's own."""

    def __init__(self, engine, folder, make_image):
        self.engine, self.folder, self.name = engine, folder, f"test-{secrets.token_hex(4)}"
        self.label = f"test={self.name}"  # every image that is made on the way inherits it
        self.shell = make_image({"bin/sh": shutil.which("sh")}, f"LABEL {self.label}")

    def release(self, steps, upper=None):
        """The builder of a process that starts with these recipes."""
        recipes = {self.name: f"FROM {self.shell}\n{steps}\n"}
        recipes |= {f"{self.name}-upper": f"FROM patchkiln/{self.name}\n{upper}\n"} if upper else {}
        for name, dockerfile in recipes.items():
            (self.folder / "images" / name).mkdir(parents=True, exist_ok=True)
            (self.folder / "images" / name / "Dockerfile").write_text(dockerfile)
        found = Recipes(self.folder)
        assert all(found[name] for name in recipes)  # read now, before a later release replaces the files
        return Images(self.engine, self.folder / "data", found)

    def made(self):
        return self.engine.images(all=True, quiet=True, filters={"label": self.label, "since": self.shell})


@pytest.fixture
def project(engine, tmp_path, make_image, caplog, monkeypatch):
    # A test of a command may have sent this log elsewhere.
    monkeypatch.setattr(images.log, "handlers", [caplog.handler])
    monkeypatch.setattr(images.log, "propagate", False)
    caplog.set_level(logging.INFO, images.log.name)
    project = Project(engine, tmp_path, make_image)
    yield project
    for _ in range(2):  # a parent can go only after its children
        for image in project.made():
            with suppress(NotFound, docker.errors.APIError):
                engine.remove_image(image, force=True, noprune=True)


@pytest.fixture
def credentials(tmp_path, monkeypatch):
    parts = {"CERTIFICATE": "QUJD", "PRIVATE KEY": "private-key"}
    bundle = "".join(f"-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n" for kind, body in parts.items())
    (tmp_path / "ca.pem").write_text(bundle)
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("PIP_INDEX_URL", "https://it's:pass-word@127.0.0.1:1/path-token/simple/")
    monkeypatch.setenv("https_proxy", "http://user:proxy-word@127.0.0.1:1")


def builds(caplog):
    return [message.removeprefix("Built patchkiln/") for message in caplog.messages if message.startswith("Built")]


@pytest.mark.extended
def test_a_missing_image_is_built_once_for_all_who_need_it(project, caplog):
    builder, upper = project.release("RUN echo lower >/lower", "RUN test -e /lower"), f"{project.name}-upper"
    with ThreadPoolExecutor(3) as threads:
        [image] = set(threads.map(builder.ensure, [upper] * 3))
    assert builder.ensure(upper) == builder.build(upper) == image
    assert builds(caplog) == [project.name, upper]
    assert any(message.endswith(": test -e /lower") for message in caplog.messages)


@pytest.mark.extended
def test_an_upgrade_builds_anew_and_the_old_release_keeps_its_image(project, engine, caplog):
    upper = f"{project.name}-upper"
    old, new = (project.release(f"ENV RELEASE={number}", "USER 1") for number in (1, 2))
    first, second = old.ensure(upper), new.ensure(upper)
    assert "RELEASE=2" in engine.inspect_image(f"patchkiln/{upper}")["Config"]["Env"]
    assert (old.ensure(upper), new.ensure(upper)) == (first, second) != (first, first)
    assert len(builds(caplog)) == 4


def test_a_users_image_under_our_name_is_used_as_it_is(project, engine):
    engine.tag(project.shell, f"patchkiln/{project.name}")
    try:
        assert project.release("RUN false").ensure(project.name) == engine.inspect_image(project.shell)["Id"]
    finally:
        engine.remove_image(f"patchkiln/{project.name}")


def test_a_job_builds_the_image_that_it_names(project, docker_backend, engine, monkeypatch):
    project.release("ENV MADE=here")
    for name, value in vars(Recipes(project.folder)).items():
        monkeypatch.setattr(RECIPES, name, value)
    image = docker_backend().pin(f"patchkiln/{project.name}:latest")
    assert "MADE=here" in engine.inspect_image(image)["Config"]["Env"]


@pytest.mark.extended
def test_no_credential_stays_in_the_build_cache_or_an_image(project, engine, credentials):
    # The patterns show that the step has the secrets, without spelling them in the Dockerfile.
    sees = 'case "$PIP_INDEX_URL $https_proxy" in *:p?ss-word@*/p?th-token/*:pr?xy-word@*) ;; *) exit 1 ;; esac'
    steps = f'COPY host /host\nRUN . /host/env && {sees} && test -s "$PIP_CERT" && echo >/fetched'
    project.release(f"{steps}\nFROM {project.shell}\nCOPY --from=0 /fetched /").build(project.name)

    kept = b"".join(chunk for image in project.made() for chunk in engine.get_image(image))
    kept += repr([(engine.inspect_image(image), engine.history(image)) for image in project.made()]).encode()
    assert b"QUJD" in kept  # so the throwaway stage is among them
    assert [secret for secret in SECRETS if secret.encode() in kept] == []
    assert engine.containers(all=True, filters={"label": project.label}) == []


def test_a_failed_build_shows_the_end_of_its_log_and_no_credential(project, engine, credentials, caplog):
    lines = 'n=0; while [ $n -lt 200 ]; do echo "line $((n += 1))"; done'
    builder = project.release(f'COPY host /host\nRUN . /host/env; {lines}; echo "$PIP_INDEX_URL $https_proxy"; exit 7')
    with pytest.raises(SandboxUnavailable, match=f"`patchkiln images build {project.name}`") as raised:
        builder.ensure(project.name)
    [log] = project.folder.glob("data/docker/*.log")
    assert str(log) in str(raised.value)
    for text, has_the_start in ((str(raised.value), False), (log.read_text(), True)):
        assert "line 200\nhttps://****@127.0.0.1:1/****/simple/ http://****@127.0.0.1:1\n" in text
        assert ("line 1\n" in text) == has_the_start
    assert "line 200" not in caplog.text
    assert engine.containers(all=True, filters={"label": project.label}) == []


def test_an_engine_that_goes_away_does_not_give_away_the_settings(project, credentials, monkeypatch):
    builder = project.release("USER 1")
    with closing(docker.APIClient(f"tcp://127.0.0.1:{free_port()}", version="1.41")) as gone:
        monkeypatch.setattr(project.engine, "build", gone.build)
        with pytest.raises(SandboxError, match="could not build") as raised:
            builder.ensure(project.name)
    assert not any(secret in str(raised.getrepr(style="native")) for secret in SECRETS)


def test_with_no_way_to_get_debian_the_error_names_both(project, monkeypatch, tmp_path):
    monkeypatch.setattr(images, "DEBIAN", f"{project.name}:absent")
    monkeypatch.setenv("PATCHKILN_DEBIAN_IMAGE", f"127.0.0.1:{free_port()}/debian")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailable, match=r"(?s)connection refused.*PATCHKILN_DEBIAN_IMAGE.*mmdebstrap"):
        project.release("").build(images.DEBIAN)


def test_the_command_refuses_a_name_that_has_no_recipe():
    done = subprocess.run([*PATCHKILN, "images", "build", "python", "pyhton"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no recipe for pyhton; the images are base, go, " in done.stderr
