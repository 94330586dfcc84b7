"""Recognising a check that runs pytest, in a form to which a plugin can safely be added."""

import functools
import re
from typing import NamedTuple

# Only `&&` may join commands. After `||` or `;`, or behind `make`, a failed test need not be the last word.
_WORD = r"""(?:2>&1|\$\([^()]*+\)|[^\s;&|<>()`'"\\#]|'[^']*+'|"(?:[^"\\]|\\.)*+")++"""
_GAP = r"(?:[ \t]|\\\n)++"
_AND = rf"(?:{_GAP})?&&\s*+"
_COMMAND = rf"{_WORD}(?:{_GAP}{_WORD})*+"
_PYTHON = r"(?:\S*/)?python[\d.]*+"
_PYTEST = re.compile(
    rf"""(?P<before>(?:{_COMMAND}{_AND})*?(?:\w++={_WORD}{_GAP})*+)
    (?P<runner>(?:(?:uv|poetry|pdm)\ run(?:\ --[\w-]++)*+\ )?
        (?:{_PYTHON}(?:\ -[bBOu]++|\ -[WX]\ ?{_WORD})*+\ -m\ )?
        (?P<coverage>coverage\ run(?:\ -[\w=,./-]{{2,}}+|\ -[ap])*+\ -m\ )?
        (?:\S*/)?(?:pytest|py\.test))
    (?:{_GAP}{_WORD})*+(?P<after>(?:{_AND}{_COMMAND})*+)""",
    re.VERBOSE,
)
_PRELOADABLE = re.compile(r"(?:(python[\d.]*) -m )?pytest")


class PytestCommand(NamedTuple):
    before: str
    rest: str  # from the word that starts pytest
    python: str | None  # the interpreter in which pytest can be loaded ahead, if any
    can_split: bool  # nothing in the command needs all the tests to have run in one place


@functools.lru_cache(maxsize=256)
def recognise(script: str) -> PytestCommand | None:
    script = script.strip()
    if "pytest" not in script.replace("py.test", "pytest") or not (found := _PYTEST.fullmatch(script)):
        return None
    plain = None if found["before"] else _PRELOADABLE.fullmatch(found["runner"])
    python = plain and (plain[1] or "python")
    return PytestCommand(
        found["before"], script[found.end("before") :], python, not (found["after"] or found["coverage"])
    )
