"""What the expiry of branches needs of Redis: the repositories to look at, and how long each branch has been unused."""

import json
from collections.abc import Mapping

from patchkiln.jobs.job import DraftState
from patchkiln.queue.store import Store, faults, key

KEPT_FOR = 30 * 24 * 3600  # seconds after the last sweep; forgetting only delays an expiry


class BranchAges:
    def __init__(self, store: Store) -> None:
        self._redis = store.redis

    def add_repo(self, repo: str) -> None:
        """An entry such as `acme/*` does not list its repositories, so each is noted when a job names it."""
        with faults():
            self._redis.sadd(key("expiring"), repo)

    def remove_repo(self, repo: str) -> None:
        with faults():
            self._redis.srem(key("expiring"), repo)

    def repos(self) -> set[str]:
        with faults():
            return {name.decode() for name in self._redis.smembers(key("expiring"))}

    def drafts(self, repo: str) -> list[DraftState]:
        """This goes through every key, so it is asked only just before a removal."""
        with faults():
            names = self._redis.scan_iter(key("draft", "*"), count=5000)
            records = [self._redis.hmget(name, "repo", "state") for name in names]
        return [DraftState.model_validate_json(state) for name, state in records if name == repo.encode()]

    def take_turn(self, repo: str, seconds: float) -> bool:
        """True for only one worker in that time."""
        with faults():
            return bool(self._redis.set(key("swept", repo), 1, nx=True, px=max(round(seconds * 1000), 1)))

    def update(self, repo: str, tips: Mapping[str, str]) -> dict[str, float]:
        """For how many seconds each branch has been seen at this tip. Any other branch is forgotten."""
        with faults():
            now = self._redis.time()[0]
            before = json.loads(self._redis.get(key("branches", repo)) or "{}")
            since = {name: before[name][1] if before.get(name, [None])[0] == tip else now for name, tip in tips.items()}
            self._redis.set(key("branches", repo), json.dumps({n: (tips[n], since[n]) for n in tips}), ex=KEPT_FOR)
        return {name: now - since[name] for name in tips}
