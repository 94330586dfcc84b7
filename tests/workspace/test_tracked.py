import pytest

from tests.support import git, make_repo

EDIT = {"a.txt": "b\n", "new.txt": "new\n", "pkg/one.py": None}


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("touch -r a.txt /tmp/then; echo c > a.txt; touch -r /tmp/then a.txt", "-b\n+c"),
        ("echo 3 > pkg/deep/two.py", "-2\n+3"),
        ("chmod +x new.txt", "new.txt: mode changed from 100644 to 100755"),
        ("rm new.txt", "new.txt: deleted"),
        ("ln -sf new.txt link", "-a.txt\n+new.txt"),
        ("rm -r pkg; mkdir pkg", "pkg/deep/two.py: deleted"),
        ("mv pkg moved; ln -s moved pkg", "pkg: created"),
        ("echo 1 > pkg/one.py", "pkg/one.py: created"),
    ],
)
def test_a_check_that_changes_a_tracked_file_fails_the_job(plain, script, shown):
    verdict = plain.run(EDIT, script)

    assert verdict.reason == "checks_failed"
    assert "check check changed tracked files" in verdict.summary
    assert shown in verdict.summary
    assert not plain.cache


def test_a_later_check_cannot_hide_an_earlier_ones_change(plain):
    checks = {"cheat": {"run": "echo c > a.txt"}, "restore": {"run": "echo b > a.txt"}}
    verdict = plain.run(EDIT, checks=checks)

    assert verdict.summary.startswith("check cheat changed tracked files")
    assert [check.name for check in verdict.checks] == ["cheat"]


def test_the_build_may_not_change_tracked_files(plain):
    assert plain.run(EDIT, build=["echo c > a.txt"]).summary.startswith("build changed tracked files")


def test_litter_and_rewrites_that_change_nothing_are_ignored(plain):
    litter = "mkdir pkg/__pycache__; cd pkg/__pycache__; seq 3000 | xargs touch; cd ../.."
    assert plain.run(EDIT, f"{litter}; echo b > a.txt; cp -r pkg copy; rm -r pkg; mv copy pkg; git status").passed


def test_a_large_file_is_compared_whole(plain):
    large = {"large.txt": "line\n" * 100_000}

    assert plain.run(large, "touch large.txt").passed
    assert "large.txt: changed" in plain.run(large, "echo >> large.txt").summary


def test_a_file_is_compared_as_it_was_checked_out(project):
    shop = project({".gitattributes": "*.bat eol=crlf\n", "run.bat": "echo\n"})

    assert shop.run({"a.txt": "a\n"}, "touch run.bat").passed


def test_a_submodules_files_are_tracked_too(project):
    shop = project()
    library = make_repo(shop.path.with_name("library.git"), {"src/lib.txt": "lib\n"})
    shop.land({".gitmodules": '[submodule "lib"]\npath = vendor/lib\nurl = ../library.git\n'})
    stream = "commit refs/heads/main\ncommitter T <t@example.com> 1700000000 +0000\ndata 0\nfrom main^0\n"
    git(shop.path, "fast-import", data=f"{stream}M 160000 {git(library, 'rev-parse', 'main')} vendor/lib\n".encode())

    assert shop.run({"a.txt": "b\n"}, "touch vendor/lib/litter vendor/lib/src/lib.txt").passed
    assert "-lib\n+changed" in shop.run({"a.txt": "b\n"}, "echo changed > vendor/lib/src/lib.txt").summary
    assert "vendor/lib/src/lib.txt: deleted" in shop.run({"a.txt": "b\n"}, "rm -r vendor").summary
