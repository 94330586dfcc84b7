"""What a person is told when bubblewrap does not start."""

import os

import pytest

from patchkiln_sandbox.api import SandboxUnavailable
from patchkiln_sandbox.bubblewrap import backend
from tests.git.helpers import script


@pytest.mark.parametrize(
    ("restricted", "complaint", "advice"),
    [
        ("1", "setting up uid map: Permission denied", 'profile patchkiln-bwrap "{bwrap}" flags=(unconfined)'),
        ("0", "No permissions to create new namespace", "user.max_user_namespaces"),
        ("1", "Unknown option --size", "bubblewrap 0.7 or later"),
    ],
)
def test_the_advice_fits_the_cause(tmp_path, monkeypatch, restricted, complaint, advice):
    bwrap = script(tmp_path / "bin/bwrap", f"echo 'bwrap: {complaint}' >&2; exit 1")
    (tmp_path / "switch").write_text(f"{restricted}\n")
    monkeypatch.setenv("PATH", str(bwrap.parent), prepend=":")
    monkeypatch.setattr(backend, "APPARMOR_SWITCH", tmp_path / "switch")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(SandboxUnavailable) as caught:
        backend.BubblewrapBackend(tmp_path / "data")
    assert advice.format(bwrap=bwrap) in str(caught.value)
    assert "apparmor_restrict" not in str(caught.value)
