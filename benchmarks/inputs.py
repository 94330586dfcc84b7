"""The repositories and the image. They are fetched or made on first use, and kept in a folder that git ignores."""

import functools
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from patchkiln_sandbox.docker.recipes import PROJECT
from tests.extra_images import build_image
from tests.support import git, make_repo

CACHE = Path(os.environ.get("PATCHKILN_BENCH_CACHE") or PROJECT / ".bench_cache").resolve()
IMAGE = "patchkiln/bench"
SDISTS = {"small": "itsdangerous==2.2.0", "django": "django==5.2"}
EDITED = {
    "small": [f"src/itsdangerous/{name}.py" for name in ("encoding", "signer", "timed")],
    "django": [f"django/utils/{name}.py" for name in ("html", "http", "text")],
    "large": [f"area{number}/part0/file0.py" for number in (0, 30, 60)],
}


def repository(name: str) -> Path:
    """A packed bare repository with one commit on `main`."""
    path = CACHE / f"{name}.git"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            files = _sdist(SDISTS[name], Path(scratch)) if name in SDISTS else _generated()
            made = make_repo(Path(scratch, "repo.git"), files)
            git(made, "repack", "-adq")
            made.rename(path)
    return path


@functools.cache
def image() -> str:
    build_image(IMAGE, Path(__file__).with_name("Dockerfile"))
    return IMAGE


def _sdist(requirement: str, folder: Path) -> dict[str, tuple[int, bytes]]:
    options = ["--quiet", "--no-deps", "--no-binary", requirement.partition("==")[0], "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as tar:
        return {
            member.name.partition("/")[2]: (
                0o100755 if member.mode & 0o100 else 0o100644,
                tar.extractfile(member).read(),
            )
            for member in tar
            if member.isfile()
        }


def _generated() -> dict[str, str]:
    """70,000 different files in 1,400 folders. One in ten is Python."""
    files = {}
    for number in range(70_000):
        path = f"area{number // 1000}/part{number // 50 % 20}/file{number % 50}.{'txt' if number % 10 else 'py'}"
        files[path] = "".join(
            f"def step_{number}_{step}(value):\n    return value + {step}\n\n\n" for step in range(10)
        )
    return files
