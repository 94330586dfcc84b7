"""The command line. Each command is loaded only when it is called, so none pays for another's imports."""

import atexit
import gc
import os
import sys
import traceback
from importlib import import_module
from types import ModuleType
from typing import Any

import click

from patchkiln.cli.exits import EXIT_BAD_REQUEST, EXIT_FAULT, Failure
from patchkiln.errors import BadRequest, PatchkilnError

_MODULES = {
    "run": "run",
    "init": "init",
    "doctor": "doctor",
    "worker": "worker",
    "submit": "jobs",
    "status": "jobs",
    "logs": "jobs",
    "cancel": "jobs",
    "retry": "jobs",
    "approve": "jobs",
    "deny": "jobs",
    "up": "server",
    "serve": "server",
    "token": "server",
    "mcp": "mcp",
}


def _load(module: str) -> ModuleType:
    """Imports make objects that last as long as the process, so it is a waste to search them for garbage."""
    gc.disable()
    try:
        return import_module(f"{__name__}.{module}")
    finally:
        gc.freeze()
        gc.enable()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _MODULES.get(cmd_name)
        return getattr(_load(module), cmd_name) if module else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PatchkilnError as error:
            raise Failure(str(error), EXIT_BAD_REQUEST if isinstance(error, BadRequest) else EXIT_FAULT) from None
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception:  # Python's own status for a crash is 1, which would read as "rejected"
            raise Failure(f"an unexpected fault\n{traceback.format_exc()}", EXIT_FAULT) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="patchkiln")
def main() -> None:
    """Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it.

    Exit status: 0 committed, verified or unchanged; 1 rejected or cancelled; 2 bad request; 3 Patchkiln's own fault.
    """
    if sys.getfilesystemencoding() != "utf-8":
        # Paths and commands reach git and the sandbox in this encoding, which Python fixes as it starts.
        os.environ["PYTHONUTF8"] = "1"  # for a worker's children
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package's metadata
    atexit.register(gc.freeze)  # else Python takes every module apart on its way out
