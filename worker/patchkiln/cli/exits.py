"""How a command ends."""

from typing import TYPE_CHECKING

import click

from patchkiln.text import plain

if TYPE_CHECKING:
    from patchkiln.results import JobResult

EXIT_REJECTED = 1
EXIT_BAD_REQUEST = 2
EXIT_FAULT = 3


class Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(plain(message))
        self.exit_code = exit_code  # type: ignore[misc]


def exit_status(result: "JobResult") -> int:
    if result.ok or not result.final:
        return 0
    if result.status == "error":
        return EXIT_FAULT
    return EXIT_BAD_REQUEST if result.reason == "invalid_request" else EXIT_REJECTED
