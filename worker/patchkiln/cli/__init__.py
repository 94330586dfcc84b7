"""The command line.

A command's module is loaded only when it is needed. `--help` loads all of them, so a command imports slow or optional
libraries inside its function.
"""

import atexit
import gc
import os
import sys
import traceback
from importlib import import_module
from typing import Any

import click

from patchkiln.cli.display import EXIT_BAD_REQUEST, EXIT_FAULT
from patchkiln.errors import BadRequest, PatchkilnError
from patchkiln.text import plain

# The module that defines each command. They are listed in this order.
_MODULES = {
    "run": "local",
    "init": "local",
    "doctor": "local",
    "images": "images",
    "worker": "services",
    "submit": "jobs",
    "jobs": "listing",
    "workers": "listing",
    "status": "jobs",
    "logs": "jobs",
    "cancel": "jobs",
    "retry": "jobs",
    "publish": "jobs",
    "approve": "jobs",
    "deny": "jobs",
    "checkout": "candidates",
    "shell": "candidates",
    "up": "services",
    "serve": "services",
    "token": "services",
    "mcp": "jobs",
}
_LONG_RUNNING = ("worker", "up", "serve", "mcp")


class _CommandFailed(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(plain(message))
        self.exit_code = exit_code  # type: ignore[misc]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _MODULES.get(cmd_name)
        if cmd_name not in _LONG_RUNNING:
            # Imports make many objects and hardly any garbage. Searching them, now and at exit, would take a quarter
            # of a short command's CPU time.
            gc.set_threshold(50_000)
            atexit.register(gc.freeze)
        return getattr(import_module(f"{__name__}.{module}"), cmd_name) if module else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PatchkilnError as error:
            status = EXIT_BAD_REQUEST if isinstance(error, BadRequest) else EXIT_FAULT
            raise _CommandFailed(str(error), status) from None
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception:  # Python's own status for a crash is 1, which would read as "rejected"
            raise _CommandFailed(f"an unexpected fault\n{traceback.format_exc()}", EXIT_FAULT) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="patchkiln")
def main() -> None:
    """Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it.

    Exit status: 0 committed, verified or unchanged; 1 rejected or cancelled; 2 bad request; 3 Patchkiln's own fault.
    """
    if sys.getfilesystemencoding() != "utf-8":
        # Paths and commands reach git and the sandbox in this encoding, which Python chooses as it starts.
        os.environ["PYTHONUTF8"] = "1"  # for a worker's children
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package's metadata
