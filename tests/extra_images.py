"""Images that only tests and benchmarks need, built on top of Patchkiln's own."""

import shutil
import tempfile
from pathlib import Path

import docker

from patchkiln_sandbox.docker.images import Images
from patchkiln_sandbox.docker.recipes import PREFIX, PROJECT, Recipes


def build_image(image, *files):
    """`files` are its Dockerfile and what that copies."""
    with tempfile.TemporaryDirectory() as scratch:
        project, name = Path(scratch), image.removeprefix(PREFIX)
        shutil.copytree(PROJECT / "images", project / "images")
        (project / "worker").symlink_to(PROJECT / "worker")  # some of our recipes copy from it
        (project / "images" / name).mkdir()
        for file in files:
            shutil.copy(file, project / "images" / name)
        Images(docker.from_env().api, project, Recipes(project)).build(name)
