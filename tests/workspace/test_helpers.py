"""Patchkiln's helpers are in the sandbox of every policy that can call them."""

import pytest

from patchkiln import helpers

LIST = "patchkiln-on-changed printf '[%s]'"


def test_a_check_alone_can_call_a_helper(project):
    assert project().shows({"a b.txt": "", "-c": ""}, LIST) == "[./-c][a b.txt]"


@pytest.mark.extended
def test_setup_can_call_one_and_runs_again_when_they_change(project, monkeypatch):
    shop = project(setup=["command -v patchkiln-on-changed"])
    shop.shows({"b": ""}, "true")
    shop.shows({"c": ""}, "true")
    assert shop.stages().count("setup") == 1

    monkeypatch.setattr(helpers, "fingerprint", lambda: "of a later release")
    shop.shows({"d": ""}, "true")
    assert shop.stages().count("setup") == 2
