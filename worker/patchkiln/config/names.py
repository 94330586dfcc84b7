"""Which entry a repository's name belongs to, and where a caller may land."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

OWN_BRANCHES = "patchkiln/*"

# What `*` stands for goes into a URL or a path, so it is never a climb, an option, or a second spelling ("x.git").
_SAFE_SEGMENT = re.compile(r"(?!.*\.\.)\w[\w.-]{0,99}(?<!\.)(?<!\.git)", re.ASCII | re.IGNORECASE)


def match_entry(name: str, entries: Iterable[str]) -> str | None:
    """The entry that serves `name`: an exact one, else the most specific pattern."""
    # Hosts ignore case, so "acme/Vault" must not slip past the entry "acme/vault" to the laxer "acme/*".
    fitting = [entry for entry in entries if _fits(name.lower(), entry.lower())]
    best = max(fitting, key=lambda entry: (*_specificity(entry), _fits(name, entry), entry), default=None)
    return best if best is not None and _fits(name, best) else None


def starred_part(name: str, entry: str) -> str:
    """What `{name}` means in the entry's URL: the segments of `name` that hold the entry's `*`, or all of it."""
    pairs = zip(name.split("/"), entry.split("/"), strict=True)
    return "/".join(segment for segment, pattern in pairs if "*" in pattern) or name


def branch_allowed(branch: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(branch, pattern) for pattern in (OWN_BRANCHES, *patterns))


def _specificity(entry: str) -> tuple[bool, int]:
    return "*" not in entry, len(entry.replace("*", ""))


def _fits(name: str, entry: str) -> bool:
    segments, patterns = name.split("/"), entry.split("/")
    return len(segments) == len(patterns) and all(
        _SAFE_SEGMENT.fullmatch(segment) and fnmatchcase(segment, pattern) if "*" in pattern else segment == pattern
        for segment, pattern in zip(segments, patterns, strict=True)
    )
