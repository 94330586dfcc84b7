"""What release 0.1.0 stored opens and finishes on this code. release.py says how the dump was made."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from patchkiln import Client, NotAllowed
from tests.cluster import sandbox_kind
from tests.server.support import up
from tests.support import git, make_repo
from tests.upgrade.old_client import NEW, OLD, create
from tests.upgrade.release import FILES, operators_file, remove_layers, store_with

DUMP = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


@pytest.fixture
def repo(tmp_path):
    repo = make_repo(tmp_path / "shop", FILES, bare=False)
    yield repo
    remove_layers(repo)


def holds(now, then):
    """Whether `now` says all that `then` did. A later release may add fields."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def assert_all_opens_and_finishes(stored, said, repo):
    kiln = Client(re.search(r"PATCHKILN_URL=(\S+)", said)[1], token=stored["token"])
    landed, rejected, awaiting, queued = (
        kiln.job(stored[name]["job_id"]) for name in ("landed", "rejected", "awaiting", "queued")
    )
    with pytest.raises(NotAllowed):
        kiln.submit("shop", [create("x")], branch="main")

    for job, name in ((landed, "landed"), (rejected, "rejected"), (awaiting, "awaiting")):
        now = job.status().model_dump(mode="json")
        assert holds(now, stored[name]), (now, stored[name])
    assert {landed.id, rejected.id, awaiting.id, queued.id} <= {job.job_id for job in kiln.jobs("shop")}
    assert "checked" in "".join(event.data["text"] for event in rejected.events() if event.type == "log")
    assert f"+{OLD}" in rejected.diff()

    assert queued.result(120).commit == git(repo, "rev-parse", "agent/queued")
    assert git(repo, "log", "-1", "--format=%an: %s", "agent/queued") == "Bot: Add it"

    candidate = stored["awaiting"]["approval"]["candidate"]
    awaiting.approve(candidate)
    assert awaiting.result(60).commit == candidate == git(repo, "rev-parse", "agent/approved")

    draft = kiln.resume_draft(stored["draft"])
    assert draft.read("drafted") == f"{NEW}\n"
    draft.undo()
    assert draft.read("drafted") == f"{OLD}\n"
    draft.apply([create("added")])
    assert draft.land(branch="agent/drafted", timeout=120).status == "committed"
    assert git(repo, "diff", "--name-only", "main", "agent/drafted").split() == ["added", "drafted"]


def test_a_dump_of_its_redis(repo, redis_server):
    for command in DUMP["commands"]:
        redis_server.client.execute_command(*(str(word).encode("latin-1") for word in command))
    config = operators_file(repo)
    config.write_text(f'redis_url = "{redis_server.url}"\n{config.read_text()}')
    with up(repo, "--config", config, stop=signal.SIGINT) as (_, said):
        assert_all_opens_and_finishes(DUMP["stored"], said, repo)
    again = Client(redis_server.url).submit(
        "shop", [create("landed")], branch="agent/landed", key="landed", metadata={"run": 1}
    )
    assert again.id == DUMP["stored"]["landed"]["job_id"]


@pytest.mark.slow
@pytest.mark.parametrize("has_file", [False, True], ids=["a repository", "an operator's file"])
def test_up_takes_over_the_folder_of_its_up(repo, has_file):
    source = os.environ.get("PATCHKILN_OLD_SOURCE") or pytest.fail("name that release's source in PATCHKILN_OLD_SOURCE")
    args = ["--config", operators_file(repo)] if has_file else ["--sandbox", sandbox_kind()]
    stored, old_folder = store_with(Path(source).resolve(), repo, *args)
    assert old_folder.is_relative_to(repo.parent / "cache")
    with up(repo, *args, stop=signal.SIGINT) as (_, said):
        assert not old_folder.exists()
        assert_all_opens_and_finishes(stored, said, repo)
