"""The virtual environment in $PATCHKILN_ENV, and running programs on it."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .files import ProjectError

FROM_PINS = "from-pins"  # stands for the version of Python that suits the pinned dependencies
PROJECTS = "python-projects"  # a file there: the folders that `setup` leaves for `install`, one a line
MYPY_TARGETS = "mypy-targets"  # another: the project's code, as arguments for mypy


class Environment:
    def __init__(self) -> None:
        if "PATCHKILN_ENV" not in os.environ:
            raise ProjectError("$PATCHKILN_ENV is not set: this program is for the commands of a policy")
        self.folder = Path(os.environ["PATCHKILN_ENV"])
        self.python = self.folder / "bin/python"

    @property
    def site_packages(self) -> Path:
        return next(self.folder.glob("lib/python3*/site-packages"))

    def run(self, *command: str | Path, cwd: Path | None = None, variables: Mapping[str, str] = {}) -> None:
        """End this program if the command fails. Its own output has said why."""
        ours = {
            "VIRTUAL_ENV": str(self.folder),
            "UV_PROJECT_ENVIRONMENT": str(self.folder),
            "UV_PYTHON_DOWNLOADS": "never",
        }
        try:
            status = subprocess.run(command, cwd=cwd, env={**os.environ, **ours, **variables}).returncode
        except FileNotFoundError:
            raise ProjectError(f"the image lacks {command[0]}") from None
        if status:
            raise ProjectError(f"`{shlex.join(map(str, command[:3]))}` exited with status {status}")
