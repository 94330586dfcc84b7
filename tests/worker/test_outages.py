"""A real worker whose engine or forge is away, and `patchkiln run` when its remote is."""

import tempfile
import threading
from pathlib import Path

import docker
import pytest

from patchkiln import Client
from patchkiln.config.operator import load_config
from patchkiln.intake import read_batch
from patchkiln.interrupt import Interrupt
from patchkiln.jobs.request import JobRequest
from patchkiln.pipeline import embedded
from patchkiln.worker.maintenance import DELIVERIES_PER_ENTRY
from tests.cluster import Worker, create, toml
from tests.forges.stand_ins import GitHub
from tests.git_servers import HttpsRemote
from tests.sandbox.test_docker_engine import Relay
from tests.support import make_repo, until

NO_CHECK_IS_DUE = {"patchkiln.toml": '[checks.tests]\nrun = "true"\npaths = ["*.py"]\n'}


@pytest.mark.docker
@pytest.mark.extended
def test_jobs_wait_for_an_engine_that_starts_late_and_for_one_that_goes_away(tmp_path, redis_server, monkeypatch):
    api = docker.from_env().api
    if api.base_url != "http+docker://localhost":
        pytest.skip("the engine is not on a unix socket")
    policy = '[checks.tests]\nrun = "if [ -f slow ]; then echo begun; sleep 2; fi"\n'
    repo, client = make_repo(tmp_path / "shop.git", {"patchkiln.toml": policy}), Client(redis_server.url)
    worker = Worker(tmp_path, redis_server.url, {"shop": {"url": repo}}, concurrency=1)

    def outlast(*names):
        jobs = [*running, *(client.submit("shop", [create(name)]) for name in names)]
        until(lambda: [job.status().waiting_for for job in jobs] == ["engine"] * len(jobs))
        assert "No Docker engine answers" in jobs[-1].status().summary
        socket.symlink_to(f"{folder}/relay")
        assert {(job.result(120).status, job.result().attempts) for job in jobs} == {("committed", 1)}

    engine = api.get_adapter(api.base_url).socket_path
    with tempfile.TemporaryDirectory() as folder, Relay(f"{folder}/relay", engine) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        socket, running = Path(folder, "socket"), []
        monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
        with worker:
            outlast("x", "y")
            running = [client.submit("shop", [create("slow")])]
            next(event for event in running[0].events() if event.type == "log")
            socket.unlink()
            relay.cut()
            outlast("z")
        relay.shutdown()


@pytest.mark.extended
def test_a_forge_that_hangs_delays_no_delivery_to_another(tmp_path, redis_server):
    client, answering = Client(redis_server.url), threading.Event()
    repos = {name: make_repo(tmp_path / f"{name}.git", NO_CHECK_IS_DUE) for name in ("sick", "well")}
    with GitHub(tmp_path / "one", repos["sick"]) as sick, GitHub(tmp_path / "two", repos["well"]) as well:
        sick.before = lambda _: answering.wait()
        with Worker(tmp_path, redis_server.url, {"sick": sick.entry_of_folder, "well": well.entry_of_folder}):
            try:
                stuck = [client.submit("sick", [create("x")], pull_request=True) for _ in range(6)]
                until(lambda: {job.status().waiting_for for job in stuck} == {"forge"})
                until(lambda: len(sick.requests) >= DELIVERIES_PER_ENTRY)
                assert client.submit("well", [create("x")], pull_request=True).result(60).pull_request
                assert len(sick.requests) == DELIVERIES_PER_ENTRY
            finally:
                answering.set()
            assert all(job.result(60).pull_request for job in stuck)


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_run_with_no_queue_waits_for_its_remote_for_a_while(tmp_path, monkeypatch, comes_back):
    make_repo(tmp_path / "shop.git", NO_CHECK_IS_DUE)
    monkeypatch.setattr(embedded, "PATIENCE", 600 if comes_back else 1)
    with HttpsRemote(tmp_path) as remote:
        entry = {"url": remote.url("shop.git", remote.PASSWORD), "ca_file": remote.ca_file}
        (tmp_path / "worker.toml").write_text(toml({"data_dir": tmp_path / "data", "repos": {"shop": entry}}))
        operator, remote.fails_with, stages = load_config(tmp_path / "worker.toml"), 503, []

        def on_event(event):
            stages.append(event.data.get("stage"))
            remote.fails_with = None if comes_back else 503

        request = JobRequest.of(repo="shop", calls=read_batch([create("x")]))
        result = embedded.run_embedded(
            request, operator.repo("shop"), operator, on_event=on_event, decide=None, interrupt=Interrupt()
        )
    assert stages[0] == "waiting for the remote"
    assert result.status == "committed" if comes_back else result.status == "error" and "503" in result.summary
