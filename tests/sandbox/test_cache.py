"""The layer cache, on bubblewrap's folders. test_layers.py tests it through every backend."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.bubblewrap.backend import FolderVolumes
from patchkiln_sandbox.cache import MAIN, LayerCache


@pytest.fixture
def volumes(tmp_path):
    return FolderVolumes(tmp_path / "trees")


@pytest.fixture
def cache(tmp_path, volumes):
    return LayerCache(tmp_path, volumes)


@pytest.fixture
def build(cache, volumes):
    def build(name, below=(), meanwhile=lambda: None):
        def fill(entry, _):
            entry.volumes[MAIN], entry.size = volumes.create(name), 10
            meanwhile()

        return cache.ensure(name, below, fill)

    return build


def stored(volumes):
    return sorted(volumes.entries_by_volume().values())


def test_a_layer_is_rebuilt_once_the_one_below_it_has_been(cache, volumes, build):
    build("low")
    first = build("top", ["low"])
    assert cache.find("top") == first
    cache.drop("low")
    build("low")
    with pytest.raises(SandboxError, match="has been removed"):
        cache.require(["low", "top"])
    assert build("top", ["low"]).volume != first.volume
    assert stored(volumes) == ["low", "top"]


def test_a_failed_build_leaves_no_volume(cache, volumes, build):
    with pytest.raises(ZeroDivisionError):
        build("failed", meanwhile=lambda: 1 / 0)
    assert cache.find("failed") is None
    assert stored(volumes) == []


def test_a_sweep_evicts_the_least_recently_used_layer_that_is_not_in_use(cache, volumes, build, tmp_path):
    for last_use, name in enumerate(["used", "held", "old", "new"]):
        build(name)
        os.utime(tmp_path / "entries" / name, (0, last_use))
    held = next(volume for volume, name in volumes.entries_by_volume().items() if name == "held")
    cache.find("used")
    with ExitStack() as sandbox:
        volumes.hold(held, sandbox)
        cache.sweep(30)
    assert stored(volumes) == ["held", "new", "used"]
    assert cache.find("old") is None


def test_a_sweep_removes_unrecorded_volumes_but_spares_a_build(cache, volumes, build, tmp_path):
    build("crashed")
    (tmp_path / "entries/crashed").write_text("")
    (tmp_path / "trees/0123abcd/upper").mkdir(parents=True)
    entry = build("new", meanwhile=lambda: cache.sweep(0))
    assert stored(volumes) == ["new"]
    assert cache.find("new") == entry


def test_a_dropped_layer_stays_until_its_last_sandbox_ends(cache, volumes, build):
    volume = build("layer").volume
    with ExitStack() as sandbox:
        volumes.hold(volume.name, sandbox)
        cache.drop("layer")
        assert cache.find("layer") is None
        assert Path(volume.path, "upper").is_dir()
    cache.remove_dropped()
    assert stored(volumes) == []
    with ExitStack() as sandbox, pytest.raises(SandboxError, match="has been removed"):
        volumes.hold(volume.name, sandbox)
