"""Recognising the commands that take our pytest plugin, that can be begun ahead, or that may end halfway."""

import functools
import re
import shlex
from typing import NamedTuple

from patchkiln.gate.assessing import CHAIN_BROKE
from patchkiln.helpers import ON_CHANGED

# Only `&&` may join commands. After `||` or `;`, or behind `make`, a failed test need not be the last word.
_WORD = r"""(?:2>&1|\$\([^()]*+\)|[^\s;&|<>()`'"\\#]|'[^']*+'|"(?:[^"\\]|\\.)*+")++"""
_GAP = r"(?:[ \t]|\\\n)++"
_AND = rf"(?:{_GAP})?&&\s*+"
_COMMAND = rf"{_WORD}(?:{_GAP}{_WORD})*+"
_BIN = r"(?:[\w$./{}-]*[\w}]/bin/)?"  # of an environment, whereas a project's own script might do anything
_PYTHON = rf"{_BIN}python[\d.]*+"
_PYTEST = re.compile(
    rf"""(?P<before>(?:{_COMMAND}{_AND})*?(?:\w++={_WORD}{_GAP})*+)
    (?P<runner>(?:(?:uv|poetry|pdm)\ run(?:\ --[\w-]++)*+\ )?
        (?:{_PYTHON}(?:\ -[bBOu]++|\ -[WX]\ ?{_WORD})*+\ -m\ )?
        {_BIN}(?:pytest|py\.test))
    (?:{_GAP}{_WORD})*+(?P<after>(?:{_AND}{_COMMAND})*+)""",
    re.VERBOSE,
)
_PRELOADABLE = re.compile(
    rf"""(?P<before>(?:{ON_CHANGED}\ )?)(?:(?P<python>python[\d.]*)\ -m\ )?(?P<tool>pytest|mypy|black|flake8)
    (?:{_GAP}{_WORD})*+(?:{_AND}{_COMMAND})*+""",
    re.VERBOSE,
)
_PIPELINE = rf"(?:{_WORD}|{_GAP}|[<>]++&?|\|(?!\|)\s*+(?!#))++"
_SEPARATOR = r"(?:&&|;|(?:#[^\n]*+)?\n)\s*+"
_CHAIN = re.compile(rf"((?:(?:{_PIPELINE})?+{_SEPARATOR})++)({_PIPELINE})")
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.|#.*+""")
# A here-document and `[[` have a syntax of their own. A script with `trap` or `exit` decides for itself how it ends.
_NOT_WATCHED = re.compile(r"<<|\[\[|(?<![\w./-])(?:trap|exit)(?![\w./-])")
# No command can be put before the end of a block, or before one that reads the last exit status.
_CANNOT_FOLLOW = re.compile(r"^(?:fi|done|esac|\})(?![\w./-])|\$\{?\?")


class PytestCommand(NamedTuple):
    before: str
    rest: str  # from the word that starts pytest
    can_split: bool  # nothing in the command needs all the tests to have run in one place


@functools.lru_cache(maxsize=256)
def recognise(script: str) -> PytestCommand | None:
    script = script.strip()
    if "pytest" not in script.replace("py.test", "pytest") or not (found := _PYTEST.fullmatch(script)):
        return None
    return PytestCommand(found["before"], script[found.end("before") :], not found["after"])


@functools.lru_cache(maxsize=256)
def watch_chain(script: str) -> tuple[str, str]:
    """A line to run first, and the script to run. With them, `a && b` prints CHAIN_BROKE if it never reaches `b`.

    So does `set -e; a; b`. Neither the exit status nor the report shows that, so an old failure of `a` would excuse
    the lack of `b`.
    """
    found = _CHAIN.fullmatch(script.strip())
    if not found or _NOT_WATCHED.search(_QUOTED_OR_COMMENT.sub("", script)) or _CANNOT_FOLLOW.search(found[2]):
        return "", script
    return f"trap {shlex.quote(f'echo {shlex.quote(CHAIN_BROKE)}')} EXIT\n", f"{found[1]}trap - EXIT && {found[2]}"


class Preloadable(NamedTuple):
    tool: str  # its module
    python: str | None  # None: the command starts the tool's own script
    before: str  # the words that give it the changed files


@functools.lru_cache(maxsize=256)
def preloadable(script: str) -> Preloadable | None:
    """A command that starts with a tool which takes long to import, and with nothing that could change the import."""
    found = _PRELOADABLE.fullmatch(script.strip())
    return Preloadable(found["tool"], found["python"], found["before"]) if found else None
