import pytest

from patchkiln.tree import EXECUTABLE, REGULAR, File

SHOUT = 'xargs -d "\\n" sed -i "s/.*/\\U&/" < "$PATCHKILN_CHANGED"'


def test_fix_keeps_changes_to_the_batch_and_to_declared_paths(plain):
    fix = [SHOUT, "chmod +x new.txt; rm pkg/one.py; mkdir gen; echo made > gen/out; touch litter"]

    assert plain.fix({"new.txt": "new\n", "a.txt": "SAME\n"}, fix=fix, fix_paths=["gen/", "one.py"]) == {
        "new.txt": File(EXECUTABLE, b"NEW\n"),
        "gen/out": File(REGULAR, b"made\n"),
        "pkg/one.py": None,
    }


def test_fix_may_not_change_other_files(plain):
    verdict = plain.fix({"new.txt": ""}, fix=["echo >> a.txt; rm -r pkg/deep"])

    assert verdict.reason == "policy"
    assert "a.txt, pkg/deep/two.py" in verdict.summary


def test_a_failed_fix_rejects_the_batch_with_its_log(plain):
    verdict = plain.fix({"new.txt": ""}, fix=["echo cannot parse; false"])

    assert (verdict.reason, verdict.checks[0].log) == ("checks_failed", "cannot parse\n")


@pytest.mark.docker
@pytest.mark.extended
def test_lock_runs_without_the_source_and_before_a_setup_that_needs_it(project):
    shop = project(
        {"deps.in": "1\n", "deps.lock": "1\n", "source.txt": ""},
        setup_files=["deps.*"],
        setup=["cmp deps.in deps.lock"],
        lock=["test ! -e source.txt && cp deps.in deps.lock"],
        lock_paths=["deps.lock"],
    )
    assert shop.fix({"source.txt": "edited"}) == {}
    assert not shop.backend.opened

    assert shop.fix({"deps.in": "2\n", "notes": ""}, fix=["cp deps.lock notes"]) == {
        "deps.lock": File(REGULAR, b"2\n"),
        "notes": File(REGULAR, b"2\n"),
    }
    assert [spec.egress is not None for spec in shop.backend.opened] == [True, False]


@pytest.mark.docker
def test_a_lock_file_that_holds_a_credential_is_refused(plain):
    policy = {"setup_files": ["a.txt"], "lock": ["echo $TOKEN > a.lock"], "lock_paths": ["a.lock"]}
    verdict = plain.fix({"a.txt": "b"}, setup_secrets={"TOKEN": "s3cr3t-t0ken"}, **policy)

    assert verdict.reason == "policy"
    assert "credential into a.lock" in verdict.summary


def test_fix_leaves_the_sandboxes_that_have_imported_pytest_to_the_checks(project):
    shop = project(fix=["true"], checks={"tests": {"run": "pytest --version"}})
    shop.fix({"b.py": ""})
    shop.run({"b.py": ""})
    assert [bool(spec.ahead.commands) for spec in shop.backend.opened] == [False, True]
