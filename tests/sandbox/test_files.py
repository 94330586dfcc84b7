"""Writing, reading and noticing files, on every backend."""

import io
import stat

import pytest

from patchkiln_sandbox.api import UID
from tests.sandbox.support import MIB, MTIME, also_plain, covers, sh, tar

ODD_NAMES = ["-rf", "a b", "it's", "new\nline", "back\\nslash", "*", "[a]", "$(x)", "é", "\udcff", "..dots", "x" * 200]


def test_write_deletes_and_then_unpacks(fresh):
    files = {"repo/a": "now a file", "repo/top.txt/in": "now a folder", "repo/new/run": (0o755, "")}
    fresh.write(tar(files, MTIME + 5), ["repo/a", "repo/top.txt", "repo/gone.txt", "repo/never"])
    assert sh(fresh, "cat a top.txt/in; ls gone.txt 2>/dev/null; true") == "now a filenow a folder"
    assert sh(fresh, "stat -c '%a %u %Y' new/run") == f"755 {UID} {MTIME + 5}"
    fresh.write(tar({}))
    fresh.write(io.BytesIO(), ["repo/new"])
    sh(fresh, "[ ! -e new ]")


def test_any_name_and_content_make_the_round_trip(fresh):
    files = {f"repo/{name}": b"exit\n\0" + bytes([number]) for number, name in enumerate(ODD_NAMES)}
    files["repo/large"] = bytes(range(256)) * (12 << 10)
    fresh.write(tar(files))
    assert {path: content for path, (_, content) in fresh.read(files, 4 * MIB).items()} == files
    sh(fresh, 'for file in ./* ./..d*; do [ -d "$file" ] || echo >>"$file"; done')
    changed = fresh.changed()
    assert all(covers(changed, path) for path in files)
    fresh.write(tar({}), files)
    assert list(fresh.read([*files, "repo/tool"], 0)) == ["repo/tool"]


def test_read_takes_files_and_links_as_they_are(sandbox):
    sh(sandbox, "ln -s top.txt link; ln -s a through; ln top.txt hard; mkfifo pipe; seq 9999 >/tmp/report")
    paths = [f"repo/{name}" for name in ("top.txt", "link", "hard", "tool", "pipe", "a", "through/same.txt", "none")]
    assert sandbox.read([*paths, "/tmp/report"], 7) == {
        "repo/top.txt": (stat.S_IFREG | 0o644, b"top"),
        "repo/hard": (stat.S_IFREG | 0o644, b"top"),
        "repo/link": (stat.S_IFLNK | 0o777, b"top.txt"),
        "repo/tool": (stat.S_IFREG | 0o755, b"#!/bin/s"),
        "/tmp/report": (stat.S_IFREG | 0o644, b"1\n2\n3\n4\n"),
    }
    assert sandbox.read([], 1) == sandbox.read(["repo/none"], 1) == {}


@pytest.mark.parametrize(
    "tamperings",
    [
        {
            f"printf TOP >top.txt; touch -d @{MTIME} top.txt": "top.txt",
            "rm gone.txt": "gone.txt",
            "chmod -x tool": "tool",
            "rm -r src/pkg; mkdir src/pkg; echo one >src/pkg/one.py": "src/pkg/two.py",
            "mv a t; mv b a; mv t b": "a/same.txt",
            "echo >quiet/deep/file; chmod 300 quiet/deep": "quiet/deep/file",
        },
        {
            "rm -r a; ln -s b a": "a/same.txt",
            "ln top.txt /kiln/env/alias; echo >/kiln/env/alias": "top.txt",
            "mv src moved": "src/pkg/one.py",
            "echo >quiet/deep/.hidden": "quiet/deep/.hidden",
        },
        {"cd ..; mv repo old; mkdir repo": "top.txt"},
        {"echo >top.txt; chmod 0 /kiln": "top.txt"},
    ],
)
def test_no_change_goes_unseen(fresh, tamperings):
    sh(fresh, "set -e; " + "; ".join(tamperings))
    changed = fresh.changed()
    assert [path for path in tamperings.values() if not covers(changed, f"repo/{path}")] == []


@also_plain
def test_files_in_new_folders_are_listed(sandbox):
    sh(sandbox, "mkdir -p new/.deep ../env/lib; touch new/.deep/file ../env/lib/token")
    assert {"repo/new/.deep/file", "env/lib/token"} <= sandbox.changed()


def test_a_folder_can_be_left_out_of_the_changes(fresh):
    sh(fresh, "echo >src/pkg/one.py; echo >top.txt")
    assert fresh.changed(ignoring="repo/src") == {"repo/top.txt"}


def test_changes_are_told_exactly_with_copy_on_write(fresh):
    assert fresh.changed() == set()
    sh(fresh, "echo >src/pkg/one.py; rm gone.txt; mkdir src/cache; cd src/cache; seq 2000 | xargs touch")
    changed = fresh.changed()
    assert {path for path in changed if not path.startswith("repo/src/cache")} == {
        "repo/src/pkg/one.py",
        "repo/gone.txt",
    }
