"""How git's names are spelt: object ids, branches, and paths that are not UTF-8."""

import re

OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# The rules of git-check-ref-format.
_BAD_BRANCH = re.compile(r"(^|/)(\.|/|$)|\.lock(/|$)|\.\.|\.$|@\{|[\x00-\x20\x7f~^:?*[\\\ud800-\udc7f]|^HEAD$")


def is_branch_name(name: str) -> bool:
    return not _BAD_BRANCH.search(name)


def encodable(text: str) -> str:
    """A name that is not UTF-8 holds surrogates, which neither JSON nor Redis can carry."""
    return text.encode(errors="backslashreplace").decode()
