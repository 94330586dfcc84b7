"""Patchkiln's verdicts on four real projects, against those of a new machine. CONTRIBUTING.md lists the settings."""

import os
import subprocess
import sys
import textwrap
import time
import tomllib
from collections import Counter
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

from patchkiln import Client
from tests.cluster import Worker
from tests.verdicts.history import History
from tests.verdicts.projects import PROJECTS
from tests.verdicts.replay import LANDED, REFUSED, RIGHT, WRONG, replay

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(7200)]

# Projects are handled two at a time, which is a worker's default concurrency. Each one's batches go in a row.
AT_ONCE = 2


@pytest.fixture
def product(monkeypatch):
    """The source folder that the worker and `init` run from. The client is always this checkout's."""
    folder = Path(os.environ.get("PATCHKILN_VERDICTS_SOURCE") or Path(__file__).parents[2]).resolve()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder / "worker"), str(folder / "sandbox")]))
    loaded = subprocess.check_output([sys.executable, "-c", "import patchkiln; print(patchkiln.__file__)"], text=True)
    assert Path(loaded.strip()).is_relative_to(folder)
    return folder


@pytest.fixture
def cache(pytestconfig):
    return Path(os.environ.get("PATCHKILN_VERDICTS_CACHE") or pytestconfig.cache.mkdir("verdicts")).resolve()


@pytest.fixture
def network():
    path = os.environ.get("PATCHKILN_TEST_CONFIG")
    return tomllib.loads(Path(path).read_text()).get("network", {}) if path else {}


def test_verdicts_agree_with_a_new_machine(product, cache, network, redis_server, tmp_path, capsys):
    seed = int(os.environ.get("PATCHKILN_VERDICTS_SEED", "1"))
    names = os.environ.get("PATCHKILN_VERDICTS_PROJECTS", "").split()
    projects = [{project.name: project for project in PROJECTS}[name] for name in names] or PROJECTS
    repos = {project.name: {"url": tmp_path / f"{project.name}.git", "branches": ["main"]} for project in projects}

    with capsys.disabled(), ThreadPool(AT_ONCE) as pool:
        print(f"\nSeed {seed}, Patchkiln from {product}. Finding the truth, which is slow the first time.")
        started = time.monotonic()
        histories = pool.map(lambda project: History(project, seed, cache), projects, chunksize=1)
        containers = sum(history.truth.containers_run for history in histories)
        print(f"The truth took {time.monotonic() - started:.0f} s, and {containers} new containers.")
        assert names or sum(len(history.steps) for history in histories) >= 150

        started = time.monotonic()
        with Worker(tmp_path / "worker", redis_server.url, repos, network=network), Client(redis_server.url) as client:

            def run(history):
                return [with_progress(one) for one in replay(history, repos[history.project.name]["url"], client)]

            verdicts = [verdict for some in pool.map(run, histories, chunksize=1) for verdict in some]
        print(f"\n{len(verdicts)} batches took {time.monotonic() - started:.0f} s.\n")
        print(report(verdicts))

    wrong = [f"{one.project} {one.number}: {one.kind}" for one in verdicts if one.kind in WRONG]
    assert not wrong, f"{len(wrong)} of {len(verdicts)} verdicts are wrong"


def with_progress(verdict):
    print("." if verdict.kind in RIGHT else "X", end="", flush=True)
    return verdict


def report(verdicts):
    """Each verdict that is wrong or needed an explanation, and then a table of counts."""
    lines = []
    for one in verdicts:
        if one.kind not in (LANDED, REFUSED):
            lines.append(f"{one.kind}: {one.project} {one.number}, {one.step.batch.title}")
            lines += [f"    {textwrap.shorten(text, 400)}" for text in (one.detail, f"Patchkiln: {one.summary}")]
    counts = Counter((one.kind, one.project) for one in verdicts)
    projects = list(dict.fromkeys(one.project for one in verdicts))
    rows = [("", *projects, "all")]
    for kind in (*RIGHT, *WRONG):
        row = [counts[kind, project] for project in projects]
        rows.append((kind, *row, sum(row)))
    seconds = [round(sum(one.seconds for one in verdicts if one.project == project)) for project in projects]
    rows.append(("seconds in jobs", *seconds, sum(seconds)))
    return "\n".join([*lines, "", *(f"{row[0]:<26}" + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows)])
