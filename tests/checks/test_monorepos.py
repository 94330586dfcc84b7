"""A policy with projects, in real sandboxes."""

import threading
from dataclasses import replace

import pytest

from patchkiln.errors import Fault
from patchkiln.interrupt import Interrupted

FILES = {"lib/needs": "1\n", "lib/code": "ok\n", "api/needs": "1\n", "api/code": "ok\n", "web/code": "ok\n"}
REPORTING = (
    "for name in $(cat code); do case $name in ok) body= ;; *) body='<failure/>' status=1 ;; esac;"
    ' cases="$cases<testcase name=\\"$name\\">$body</testcase>"; done;'
    ' echo "<testsuite>$cases</testsuite>" >$PATCHKILN_REPORT; exit ${status:-0}'
)


def table(folder, run="pwd && grep ok code", **keys):
    return {"folder": folder, "checks": {"tests": {"run": run}}, **keys}


def installing(folder, **keys):
    # `prepare` stands in for `setup`, which would start a proxy. The setup files are the environment's key for both.
    steps = {"setup_files": [f"/{folder}/needs"], "prepare": ["cp needs $PATCHKILN_ENV/installed"]}
    return table(folder, "pwd && grep ok code && cat $PATCHKILN_ENV/installed", **steps, **keys)


def statuses(verdict):
    return {check.name: check.status for check in verdict.checks}


@pytest.fixture
def shop(project):
    projects = {"lib": installing("lib"), "api": installing("api", affected_by=["lib"]), "web": table("web")}
    return project(FILES, checks=None, projects=projects)


def test_a_change_runs_its_project_and_those_that_depend_on_it_each_in_its_own_environment(shop):
    verdict = shop.run({"lib/code": "ok again\n"})
    assert statuses(verdict) == {"lib:tests": "passed", "api:tests": "passed", "web:tests": "skipped"}
    assert verdict.checks[1].log == "/kiln/repo/api\nok\n1\n"

    shop.backend.built.clear()
    shop.events.clear()
    verdict = shop.run({"api/needs": "2\n", "lib/code": "ok again\n"})
    assert [check.log.split()[-1] for check in verdict.checks[:2]] == ["1", "2"]
    assert shop.stages().count("prepare") == 1

    verdict = shop.run({"web/code": "bad\n"})
    assert (verdict.reason, verdict.summary.split(":")[:2]) == ("checks_failed", ["Check web", "tests failed"])
    assert set(statuses(shop.run({"Makefile": ""})).values()) == {"passed"}

    request = shop.request({"web/code": ""})
    assert shop.service.execute(request, "cd /tmp && cat $PATCHKILN_ENV/installed").reason == "checks_failed"
    verdict = shop.service.execute(request, "cd api && pwd && cat $PATCHKILN_ENV/installed")
    assert (verdict.checks[0].log, "project api" in verdict.summary) == ("/kiln/repo/api\n1\n", True)


@pytest.mark.extended
def test_a_file_that_a_setup_file_includes_affects_its_project(project):
    projects = {"api": table("api", setup_files=["/api/requirements.txt"]), "web": table("web")}
    shop = project(FILES | {"api/requirements.txt": "-r ../web/pins.txt\n"}, checks=None, projects=projects)
    assert statuses(shop.run({"web/pins.txt": "six\n"})) == {"api:tests": "passed", "web:tests": "passed"}
    shop.land({"web/pins.txt": "six\n"})
    assert statuses(shop.run({"web/pins.txt": None})) == {"api:tests": "passed", "web:tests": "passed"}


def test_a_project_is_checked_for_a_file_that_it_links_to(project):
    projects = {"api": table("api"), "web": table("web", "true")}
    shop = project(FILES | {"api/code": (0o120000, "../web/code")}, checks=None, projects=projects)
    assert statuses(shop.run({"web/code": "bad\n"}))["api:tests"] == "failed"


def test_an_affected_project_is_built_though_it_has_no_check(project):
    projects = {"api": {"folder": "api", "build": ["grep ok code"]}, "web": table("web")}
    shop = project(FILES, checks=None, projects=projects)
    assert shop.run({"api/code": "bad\n"}).summary.startswith("In project api, build exited")


def test_a_batch_cannot_cut_the_link_by_which_it_is_checked(project):
    manifests = {"lib/go.mod": "module lib\n", "api/go.mod": "module api\nrequire lib v1.0.0\n"}
    shop = project(FILES | manifests, checks=None, projects={"lib": table("lib"), "api": table("api", "false")})
    assert statuses(shop.run({"lib/go.mod": "module renamed\n"}))["api:tests"] == "failed"


@pytest.mark.extended
def test_an_old_failure_excuses_only_itself_in_its_own_project(project):
    checks = {"tests": {"run": REPORTING, "report": "junit"}}
    projects = {name: {"folder": name, "checks": checks} for name in ("lib", "api")}
    shop = project(FILES | {"lib/code": "ok old\n"}, checks=None, projects=projects, gate="no_new_failures")
    verdict = shop.run({"lib/more": "", "api/code": "ok old\n"}, grace_period=float("inf"))
    assert statuses(verdict) == {"lib:tests": "passed", "api:tests": "failed"}
    assert verdict.checks[0].already_failing == ["old"]


def test_projects_run_side_by_side_and_a_rejection_stops_the_others(project):
    projects = {"lib": table("lib", "sleep 1000"), "api": table("api", "false")}
    verdict = project(FILES, checks=None, projects=projects, grace_period=0).run({"Makefile": ""})
    assert (verdict.reason, statuses(verdict)) == ("checks_failed", {"lib:tests": "stopped", "api:tests": "failed"})


@pytest.mark.extended
def test_a_cancelled_job_stops_every_project(project):
    projects = {name: table(name, "echo begun; sleep 1000") for name in ("lib", "api")}
    shop = project(FILES, checks=None, projects=projects)
    request = shop.request({"Makefile": ""})

    def cancel(event):
        if event.type == "log":
            threading.Thread(target=request.interrupt.set).start()

    with pytest.raises(Interrupted):
        shop.decide(replace(request, emit=cancel))


@pytest.mark.extended
def test_a_broken_environment_names_its_project_and_blocks_no_other(project):
    projects = {
        "lib": table("lib", prepare=["false"]),
        "api": table("api", build=["grep ok code"]),
    }
    shop = project(FILES, checks=None, projects=projects)
    assert shop.run({"api/more": ""}).passed
    assert shop.run({"api/code": ""}).summary.startswith("In project api, build exited")
    with pytest.raises(Fault, match="in project lib, the environment is broken"):
        shop.run({"lib/more": ""})


@pytest.mark.extended
def test_a_formatter_gets_only_its_own_projects_files_and_no_sandbox_without_any(project):
    fixer = {"fix": ["patchkiln-on-changed sed -i s/old/new/"], "fix_when": ["*.py"]}
    projects = {"root": table(".", **fixer), "api": table("api", **fixer), "web": table("web")}
    shop = project(FILES, checks=None, projects=projects)
    assert (shop.fix({"api/a.txt": "old\n", "web/a.py": "old\n"}), shop.backend.opened) == ({}, [])

    fixed = shop.fix(dict.fromkeys(["a.py", "api/b.py", "api/c.txt", "web/d.py"], "old old\n"))
    assert {path: file.data for path, file in fixed.items()} == {"a.py": b"new old\n", "api/b.py": b"new old\n"}


@pytest.mark.extended
def test_what_one_formatter_writes_is_not_installed_for_the_next(project):
    # A person may have approved the setup file as the batch has it, and `setup` is given the operator's secrets.
    projects = {
        "lib": table("lib", fix=["echo unseen >../api/needs"]),
        "api": installing("api", fix=["cat needs >code"]),
    }
    shop = project(FILES, checks=None, projects=projects)
    request = shop.request({"lib/code": "", "api/needs": "approved\n", "api/code": ""})
    assert shop.service.fix(request)["api/code"].data == b"unseen\n"
    approved = shop.service._started.environments.describe(request.by_environment[2])
    assert shop.backend.opened[-1].layers[0] == approved.key
