"""The orders that our pytest plugin is given, and the messages that it sends back."""

import functools
from importlib import resources
from typing import Literal

from pydantic import ValidationError

from patchkiln.results import Model
from patchkiln.tree import REGULAR, File
from patchkiln_sandbox.api import ROOT
from patchkiln_sandbox.storage import digest

FOLDER = "pytest"  # under the sandbox's root
MARK = "\x1epatchkiln "


# For each test function, which is a test's id without its parameters: run every so many of its cases.
Sample = dict[str, int]


class Shard(Model):
    """A test belongs to its function's shard, or else to its file's first. An unknown file is placed by its name."""

    index: int
    count: int
    files: dict[str, list[int]] = {}
    functions: dict[str, int] = {}


class Orders(Model):
    """With none of these, every test runs in its usual order."""

    mark: str = MARK
    sample: Sample | None = None  # run only these
    shard: Shard | None = None
    map_file: str | None = None  # write a TestMap there
    unhurried: bool = False  # and do so even if that slows the run
    inbox: str | None = None  # a folder; see inbox.py

    @property
    def launcher(self) -> str:
        """The words to put before a pytest command."""
        return f"/bin/sh {ROOT}/{FOLDER}/launch.sh {ROOT}/{self.file[0]} "

    @functools.cached_property
    def file(self) -> tuple[str, File]:
        text = self.model_dump_json()
        return f"{FOLDER}/{digest(text)}.json", File(REGULAR, text.encode())


class Message(Model):
    """`failed` and `file_done` come from any run, `passed` and `done` from a sample, and the others end a shard.

    The first shard sends `waiting` and `waited` around its wait for the others' coverage.
    """

    kind: Literal["failed", "file_done", "passed", "done", "coverage", "waiting", "waited", "shard"]
    id: str = ""
    message: str = ""
    text: str = ""  # the traceback and the test's output, or the piece of coverage data whose number is `id`
    collected: int = 0
    ran: int = 0


def read_message(line: bytes) -> Message | None:
    try:
        return Message.model_validate_json(line)
    except ValidationError:
        return None  # another process wrote into the middle of it


def function_of(test: str) -> str:
    file, separator, name = test.partition("::")
    return file + separator + name.partition("[")[0]


def file_of(test: str) -> str:
    return test.partition("::")[0]


@functools.cache
def plugin_files() -> list[tuple[str, File]]:
    package = resources.files(__package__)
    sources = {f"patchkiln_pytest/{file.name}": file for file in (package / "plugin").iterdir() if file.is_file()}
    sources["launch.sh"] = package / "launch.sh"
    return [(f"{FOLDER}/{name}", File(REGULAR, file.read_bytes())) for name, file in sources.items()]
