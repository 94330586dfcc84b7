"""Small helpers for driving sandboxes in tests."""

import io
import tarfile
from contextlib import closing, contextmanager

import pytest

from patchkiln_sandbox.api import Command
from patchkiln_sandbox.docker.backend import DockerBackend
from patchkiln_sandbox.docker.engine import INSTALLATION
from patchkiln_sandbox.owner import installation_id

MTIME = 1_700_000_000
MIB = 1 << 20

BASE_FILES = {
    "repo/top.txt": "top",
    "repo/gone.txt": "gone",
    "repo/a/same.txt": "in a",
    "repo/b/same.txt": "in b",
    "repo/src/pkg/one.py": "one",
    "repo/src/pkg/two.py": "two",
    "repo/quiet/deep/file": "quiet",
    "repo/tool": (0o755, "#!/bin/sh\necho tool ran\n"),
}

KINDS = [pytest.param("docker", marks=pytest.mark.docker), "bubblewrap"]
# For tests of how the copy is made. In all else, a plain copy is the same sandbox.
also_plain = pytest.mark.parametrize("backend_kind", [*KINDS, pytest.param("docker-plain", marks=pytest.mark.docker)])


@contextmanager
def temporary_docker(data_dir, **options):
    try:
        with closing(DockerBackend(data_dir, **options)) as backend:
            yield backend
    finally:
        with closing(DockerBackend(data_dir)) as sweeper:
            sweeper.sweep(0)


def tar(files, mtime=MTIME):
    """A value is text, bytes or (mode, content)."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, value in files.items():
            mode, content = value if isinstance(value, tuple) else (0o644, value)
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.mode, member.size, member.mtime = mode, len(content), mtime
            archive.addfile(member, io.BytesIO(content))
    out.seek(0)
    return out


def run(sandbox, script, **options):
    [outcome] = sandbox.run([Command(script, **{"timeout": 60, **options})])
    return outcome


def sh(sandbox, script, **options):
    """The output of a script that has to succeed."""
    outcome = run(sandbox, script, **options)
    assert outcome.ok, outcome
    return outcome.log.strip()


def covers(changed, path):
    return any(path == doubted or path.startswith(f"{doubted}/") for doubted in changed)


def made(api, data_dir, *labels):
    """The containers and volumes of one installation, and of no other."""
    filters = {"label": [f"{INSTALLATION}={installation_id(data_dir)}", *labels]}
    containers = [container["Id"] for container in api.containers(all=True, filters=filters)]
    # One label at a time, since Podman lists the volumes that have any of several.
    found = [
        {one["Name"] for one in api.volumes(filters={"label": label})["Volumes"] or ()} for label in filters["label"]
    ]
    return containers + sorted(set.intersection(*found))
