import shutil

import pytest

from patchkiln.workspace import snapshots

EDIT = {"a.txt": "b\n"}


def test_a_snapshot_serves_later_commits_and_other_processes(project):
    shop = project()
    shop.run(EDIT)
    shop.land({"later.txt": "later\n"})
    shop.service = shop.new_service()

    assert shop.shows(EDIT, "cat a.txt later.txt; git rev-list --count HEAD") == "b\nlater\n2\n"
    assert len(shop.backend.built) == 1


@pytest.mark.extended
def test_an_evicted_layer_or_a_deleted_data_dir_is_rebuilt(project):
    shop = project()
    shop.run(EDIT)
    shop.backend.drop_layer(shop.backend.built[0])
    assert shop.shows(EDIT, "cat a.txt") == "b\n"

    shutil.rmtree(shop.data_dir)
    assert shop.shows(EDIT, "cat a.txt") == "b\n"


@pytest.mark.extended
def test_a_drifted_snapshot_catches_up_in_the_background_and_is_replaced_when_far(project, monkeypatch):
    for name, value in {"NEAR": 1, "FAR": 7}.items():
        monkeypatch.setattr(snapshots, name, value)
    shop = project({"a.txt": "", "old/gone": ""}, background=True)
    look = "echo *; git status --porcelain; git log --format=%s | wc -l"

    def after_landing(files):
        shop.land(files)
        assert shop.run(EDIT).passed
        shop.settle()
        assert shop.run(EDIT).passed
        return shop.backend.opened[-1]

    shop.run(EDIT)
    whole = shop.backend.opened[-1]
    first = after_landing({"old/gone": None, "b": "", "c": ""})
    second = after_landing({"b": None, "d": "", "e": ""})
    assert first.layers[:-1] == second.layers[:-1] == whole.layers
    assert shop.shows(EDIT, look) == "a.txt c d e\nM  a.txt\n3\n"
    assert shop.backend.opened[-1] == second
    assert {whole, first} <= set(shop.backend.retired)
    assert not shop.backend.has_layer(first.layers[-1])

    assert len(after_landing(dict.fromkeys("fghij", "")).layers) == 1
    assert not shop.backend.has_layer(whole.layers[-1])


def test_a_long_history_of_the_same_few_files_is_drift_too(project, monkeypatch):
    monkeypatch.setattr(snapshots, "NEAR", 2)
    shop = project(background=True)
    shop.run(EDIT)
    for n in range(3):
        shop.land({"a.txt": str(n)})
    shop.run(EDIT)
    shop.settle()

    assert len(shop.backend.built) == 2


def test_a_changed_policy_retires_the_warm_sandboxes(plain):
    plain.run(EDIT)
    plain.backend.retired.clear()
    plain.run(EDIT, limits={"processes": 77})
    before, after = plain.backend.opened

    assert after.limits.processes == 77
    assert before in plain.backend.retired


@pytest.mark.docker
def test_a_changed_image_retires_the_warm_sandboxes(plain):
    plain.run(EDIT)
    plain.backend.retired.clear()
    plain.run(EDIT, image="patchkiln/base")
    before, after = plain.backend.opened

    assert before.image != after.image
    assert before in plain.backend.retired


@pytest.mark.extended
def test_what_a_side_branch_prepared_does_not_serve_the_default_branch(project):
    shop = project({"run.sh": "echo main > mark\n"}, prepare=["sh run.sh"])
    shop.land({"run.sh": "echo side > mark\n"}, "side")

    assert shop.shows(EDIT, "cat mark", branch="side") == "side\n"
    assert shop.shows(EDIT, "cat mark") == "main\n"


def test_warming_waits_for_the_background(project):
    shop = project({"a.txt": "", "mod.py": ""}, background=True, warm=None)
    look = "ls -d __pycache__/mod.* 2> /dev/null | wc -l; git status --porcelain"

    assert shop.shows(EDIT, look) == "0\nM  a.txt\n"
    shop.settle()
    assert shop.shows(EDIT, look) == "1\nM  a.txt\n"


def test_warming_that_goes_wrong_is_left_out(project):
    shop = project({"a.txt": "", "b.txt": "b\n"}, warm=["touch cache; echo spoiled > b.txt"])

    assert shop.shows(EDIT, "cat b.txt; test ! -e cache") == "b\n"
