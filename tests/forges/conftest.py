import pytest

from patchkiln.errors import Fault
from tests.forges.stand_ins import GitHub, GitLab
from tests.rig import rig

__all__ = ["rig"]

SITE = "https://kiln.example.com"


def serving(kind, rig, tmp_path):
    with kind(tmp_path / "forge", rig.repo) as stand_in:
        rig.configure(settings={"public_url": SITE}, **stand_in.entry_of_folder)
        yield stand_in
    assert stand_in.violations == []


@pytest.fixture(params=[GitHub, GitLab])
def forge(request, rig, tmp_path):
    """A stand-in for the rig's repository. Git uses the folder, which is quicker, unless a test calls `over_https`."""
    yield from serving(request.param, rig, tmp_path)


@pytest.fixture
def github(rig, tmp_path):
    yield from serving(GitHub, rig, tmp_path)


@pytest.fixture
def gitlab(rig, tmp_path):
    yield from serving(GitLab, rig, tmp_path)


def over_https(rig, stand_in):
    rig.configure(settings={"public_url": SITE}, **stand_in.entry)


def drain(rig):
    """Work until no job is ready. A fault hands its job back, as on a worker."""
    while lease := rig.claim("short") or rig.claim() or rig.claim("deliver"):
        try:
            rig.work(lease)
        except Fault as fault:
            lease.release(fault)


def done(rig, job):
    drain(rig)
    result = job.status()
    assert result.final, result.summary
    return result
