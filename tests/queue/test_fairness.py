import pytest

from patchkiln import QueueFull
from tests.cluster import create


def claimed(rig):
    return [lease.job for lease in iter(rig.claim, None)]


@pytest.mark.parametrize("repo", ["shop", "other"])
def test_interactive_jobs_go_first(rig, repo):
    for _ in range(3):
        rig.submit(create("x"), priority="background")
    urgent = rig.submit(create("x"), priority="interactive", repo=repo)
    assert claimed(rig)[0].id == urgent.id


def test_entries_take_turns(rig):
    for repo in ["shop"] * 6 + ["other"] * 2:
        rig.submit(create("x"), repo=repo)
    assert [job.request.repo for job in claimed(rig)[:4]].count("other") == 2


def test_an_urgent_burst_does_not_starve_another_entry(rig):
    patient = rig.submit(create("x"), repo="other", priority="background")
    for _ in range(40):
        rig.submit(create("x"), priority="interactive")
    assert patient.id in [job.id for job in claimed(rig)[:17]]


def test_a_full_queue_refuses_new_jobs_of_that_entry_alone(rig):
    rig.configure(max_queued=2)
    first = rig.submit(create("x"), key="k")
    rig.submit(create("y"))
    with pytest.raises(QueueFull) as refusal:
        rig.submit(create("z"))
    assert refusal.value.retry_after > 0
    assert rig.submit(create("x"), key="k").id == first.id
    assert rig.submit(create("z"), repo="other").status().status == "queued"


def test_jobs_are_listed_newest_first_in_pages(rig):
    jobs = [rig.submit(create(f"f{n}"), repo=repo) for n, repo in enumerate(["shop", "other", "shop", "shop"])]
    rig.work(rig.claim())
    page = rig.client.jobs("shop", limit=2)
    page += rig.client.jobs("shop", before=page[-1].submitted_at)
    assert [found.job_id for found in page] == [jobs[n].id for n in (3, 2, 0)]
    assert len(rig.client.jobs(status="committed")) == 1
