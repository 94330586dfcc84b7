import itertools
import subprocess

import pytest

from patchkiln.config.operator import match_entry
from patchkiln.config.paths import matcher
from tests.support import git

ENTRIES = ["*/*", "acme/*", "acme/svc-*", "acme/vault", "shop"]


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("shop", "shop"),
        ("acme/vault", "acme/vault"),
        ("acme/svc-a", "acme/svc-*"),
        ("acme/a.js", "acme/*"),
        ("x/y", "*/*"),
    ],
)
def test_the_most_specific_entry_serves_a_name(name, entry):
    assert match_entry(name, ENTRIES) == match_entry(name, reversed(ENTRIES)) == entry


@pytest.mark.parametrize(
    "tail", ["..", ".", "../x", "a/b", "", "*", "-x", ".git", "a b", "a\n", "a?x", "a#x", "a@x", "%2e", "a\\b", "é"]
)
def test_a_star_cannot_climb_or_inject(tail):
    assert match_entry(f"acme/{tail}", ENTRIES) is None


@pytest.mark.parametrize("name", ["acme/Vault", "ACME/vault", "acme/vault.git", "acme/vault.GIT", "acme/vault."])
def test_another_spelling_cannot_reach_a_repository_through_a_laxer_entry(name):
    assert match_entry(name, ENTRIES) is None


@pytest.mark.parametrize(
    "patterns", ["a", "/a", "a/", "a/*", "a/**", "**/b/a", "a/**/c.py", "*.py", "[ab]/b", "a/* !a/b"]
)
def test_patterns_match_as_they_do_in_git(tmp_path, patterns):
    git(tmp_path, "init", "-q")
    (tmp_path / ".gitignore").write_text(patterns.replace(" ", "\n"))
    paths = ["/".join(parts) for n in (1, 2, 3) for parts in itertools.product(["a", "b", "c.py", "x\ny"], repeat=n)]
    command = ["git", "-C", tmp_path, "check-ignore", "-z", "--stdin"]
    ignored = subprocess.run(command, input="\0".join(paths), capture_output=True, text=True, check=True).stdout
    assert list(filter(matcher(patterns.split()), paths)) == ignored.split("\0")[:-1]
