import hashlib
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import httpx
import pytest
import redis

from patchkiln import Client
from patchkiln.config.operator import load_config
from patchkiln.queue.store import Store
from patchkiln.queue.tokens import Tokens
from patchkiln.server.up import _own_images
from tests.cluster import sandbox_kind, toml
from tests.server.support import batch, homes, patchkiln, reach, up
from tests.support import RedisServer, make_repo


@pytest.mark.extended
def test_up_serves_a_file_keeps_its_jobs_and_leaves_nothing_running(tmp_path):
    folder = make_repo(tmp_path / "shop", {"a.txt": "a\n"}, bare=False)
    repos = {"shop": {"url": ".", "allow_no_checks": True}}
    (folder / "kiln.toml").write_text(toml({"sandbox": sandbox_kind(), "repos": repos}))
    with up(folder, "--config", "kiln.toml", stop=signal.SIGKILL) as (kiln, said):
        job = kiln.submit("shop", batch(), require_approval=True)
        candidate = reach(job, "awaiting_approval").approval.candidate
        state = Path(said.split()[-1])
        assert state.stat().st_mode & 0o077 == 0
        with pytest.raises(redis.AuthenticationError):
            port = re.search(r"port (\d+)", (state / "redis.conf").read_text())[1]
            redis.Redis.from_url(f"redis://127.0.0.1:{port}").ping()

    shutil.rmtree(tmp_path / "cache")
    with up(folder, "--config", "kiln.toml", stop=signal.SIGINT) as (kiln, said):
        link = re.search(r"http\S+code=\w+", said)[0]
        with httpx.Client(base_url=link.partition("/sign-in")[0], follow_redirects=True) as browser:
            csrf = re.search(r'name="csrf" value="(\w+)"', browser.get(link).text)[1]
            browser.post(f"/jobs/{job.id}/approve", data={"csrf": csrf, "candidate": candidate})
        assert kiln.job(job.id).result(60).commit == candidate
        another = patchkiln(*shlex.split(re.search("Another link: patchkiln (.*)", said)[1])).stdout.strip()
        assert httpx.get(another).status_code == 303


@pytest.mark.extended
def test_up_serves_the_current_folder_and_takes_over_what_the_cache_held(tmp_path):
    def in_cache(path):
        return tmp_path / "cache/patchkiln/up" / hashlib.sha256(os.fsencode(path)).hexdigest()[:12]

    folder = make_repo(tmp_path / 'my "shop" é', {"a.txt": "a\n"}, bare=False)
    old = RedisServer(in_cache(in_cache(folder) / "worker.toml")).start()
    token = Tokens(Store(old.url)).create("ci", None, [], ["read", "submit"])
    old.kill()
    with up(folder, "--sandbox", sandbox_kind(), stop=signal.SIGTERM) as (_, said):
        assert "patchkiln submit my-shop " in said
        kiln = Client(re.search(r"PATCHKILN_URL=(\S+)", said)[1], token=token)
        assert kiln.draft("my-shop").read("a.txt") == "a\n"
        assert not old.folder.exists()


def test_up_refuses_what_is_no_repository(tmp_path):
    refused = patchkiln("up", tmp_path, **homes(tmp_path))
    assert (refused.returncode, "repository" in refused.stderr) == (2, True), refused.stderr


def test_up_refuses_to_start_with_no_sandbox(tmp_path):
    env = homes(tmp_path) | {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    refused = patchkiln("up", make_repo(tmp_path / "shop", {"a.txt": "a\n"}), "--port", "0", **env)
    assert (refused.returncode, "--sandbox bubblewrap" in refused.stderr) == (3, True), refused.stderr


def test_up_builds_the_images_of_a_monorepos_projects(tmp_path):
    policy = '[projects.web]\nfolder = "web"\nimage = "patchkiln/node"\nsetup = ["x"]\nchecks.tests.run = "x"\n'
    repos = {"shop": {"url": str(make_repo(tmp_path / "shop", {"patchkiln.toml": policy}))}}
    (tmp_path / "kiln.toml").write_text(toml({"data_dir": str(tmp_path / "data"), "repos": repos}))
    assert list(_own_images(load_config(tmp_path / "kiln.toml"))) == ["patchkiln/node", "patchkiln/proxy"]
