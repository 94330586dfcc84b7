"""What is proposed for one project."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from patchkiln.config.policy import Check, Service
from patchkiln.text import some

REPORT = "$PATCHKILN_REPORT"


@dataclass
class Proposal:
    """Its commands start in the project's folder, and its patterns are anchored there. They may start with `/../`."""

    image: str
    system_packages: list[str] = field(default_factory=list)
    setup_files: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    prepare: list[str] = field(default_factory=list)
    build: list[str] = field(default_factory=list)
    lock: list[str] = field(default_factory=list)
    lock_paths: list[str] = field(default_factory=list)
    fix: list[str] = field(default_factory=list)
    fix_when: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    services: dict[str, Service] = field(default_factory=dict)
    checks: dict[str, Check] = field(default_factory=dict)
    parallel: bool = True
    todo: list[str] = field(default_factory=list)  # what could not be worked out


def from_git_host(urls: Iterable[str]) -> list[str]:
    """The TODO for dependencies that no registry has, if there are any."""
    # The text is committed, and a URL may hold a password.
    shown = [re.sub(r"//[^/]*@", "//", url) for url in dict.fromkeys(urls)]
    advice = "`setup` can fetch it only over https, and only if the operator's [network] allows that host."
    return [f"a dependency comes from a git host: {some(shown, 3)}. {advice}"] if shown else []
