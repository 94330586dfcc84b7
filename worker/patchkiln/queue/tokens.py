"""Bearer tokens of the HTTP API, and the sessions and sign-in links that stand for one.

Redis holds only digests of their secrets. server/caller.py decides what a token may do with a job.
"""

import hashlib
import hmac
import json
import secrets
import time
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, StringConstraints, ValidationError

from patchkiln.config.operator import branch_allowed, match_entry
from patchkiln.errors import BadRequest, Fault, NotAllowed, explain
from patchkiln.jobs.fields import Line, Strict
from patchkiln.queue.store import Store, faults, key

FORMAT = 1
LINK_TTL = 600  # seconds
SESSION_TTL = 12 * 3600
WRITERS_TTL = 120 * 86_400  # longer than any draft lives
_PREFIX = "pkt_"

Right = Literal["read", "submit", "approve"]


class Grant(Strict):
    """What a token may do. Its name is its identity: a later token of the same name is the same sender."""

    format: int = FORMAT
    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
    repos: list[Line] | None = Field(min_length=1)  # names and patterns; None: all
    branches: list[Line]  # besides patchkiln/*
    rights: list[Right] = Field(min_length=1)
    created_at: float
    digest: str = Field(repr=False)

    def covers(self, repo: str) -> bool:
        return self.repos is None or match_entry(repo, self.repos) is not None

    def covers_entry(self, entry: str) -> bool:
        """Whether it covers every repository that an entry of the operator's file, perhaps a pattern, can name."""
        return self.repos is None or entry in self.repos or ("*" not in entry and self.covers(entry))

    def touches_entry(self, entry: str) -> bool:
        """Whether it covers at least one repository that the entry can name."""
        return self.covers_entry(entry) or any(match_entry(repo, [entry]) for repo in self.repos or ())

    def refusal(self, right: Right, branch: str | None = None) -> str | None:
        if right not in self.rights:
            return f"the token {self.name} lacks the right to {right}"
        if branch and not branch_allowed(branch, self.branches):
            return f"the token {self.name} is not for the branch {branch}"
        return None

    def need(self, right: Right, branch: str | None = None) -> None:
        if refusal := self.refusal(right, branch):
            raise NotAllowed(refusal)


class Tokens:
    def __init__(self, store: Store) -> None:
        self._redis = store.redis

    def create(self, name: str, repos: Iterable[str] | None, branches: Iterable[str], rights: Iterable[str]) -> str:
        """Gives the token. Only its digest is stored, so it cannot be shown again."""
        token = f"{_PREFIX}{name}_{secrets.token_hex(24)}"
        fields = {"name": name, "repos": repos, "branches": branches, "rights": rights}
        try:
            grant = Grant.model_validate(fields | {"created_at": time.time(), "digest": _digest(token)})
        except ValidationError as error:
            raise BadRequest(explain(error)) from None
        with faults():
            self._redis.hsetnx(key("tokens"), name, grant.model_dump_json())
        if not self.find(token):
            raise BadRequest(f"there is already a token named {name}; revoke it first, or choose another name")
        return token

    def all(self) -> list[Grant]:
        with faults():
            return sorted(map(_read, self._redis.hvals(key("tokens"))), key=lambda grant: grant.name)

    def revoke(self, name: str) -> bool:
        """Whether there was such a token. Its sessions and links end with it."""
        with faults():
            return bool(self._redis.hdel(key("tokens"), name))

    def named(self, name: str) -> Grant | None:
        with faults():
            record = self._redis.hget(key("tokens"), name)
        return _read(record) if record else None

    def find(self, token: str) -> Grant | None:
        return self.current(token.removeprefix(_PREFIX).rpartition("_")[0], _digest(token))

    def current(self, name: str, digest: str) -> Grant | None:
        """The token's grant. None if it was revoked, even if a new token has its name."""
        grant = self.named(name)
        return grant if grant and hmac.compare_digest(grant.digest, digest) else None

    def new_link(self, name: str, url: str) -> str:
        grant = self.named(name)
        if not grant:
            raise BadRequest(f"there is no token named {name}")
        return f"{url.rstrip('/')}/sign-in?code={self._issue('link', grant, LINK_TTL)}"

    def use_link(self, code: str) -> Grant | None:
        with faults():
            return self._holder(self._redis.getdel(key("link", _digest(code))))

    def new_session(self, grant: Grant) -> str:
        return self._issue("session", grant, SESSION_TTL)

    def find_session(self, session: str) -> Grant | None:
        with faults():
            return self._holder(self._redis.get(key("session", _digest(session))))

    def end_session(self, session: str) -> None:
        with faults():
            self._redis.delete(key("session", _digest(session)))

    def _issue(self, kind: str, grant: Grant, ttl: int) -> str:
        secret = secrets.token_hex(24)
        with faults():
            self._redis.set(key(kind, _digest(secret)), f"{grant.name} {grant.digest}", ex=ttl)
        return secret

    def _holder(self, record: bytes | None) -> Grant | None:
        return self.current(*record.decode().split()) if record else None


def add_writers(store: Store, job_or_draft: str, *names: str) -> None:
    """Record tokens that wrote to a draft or retried a job, and so may not approve it."""
    record = key("writers", job_or_draft)
    with faults():
        store.redis.pipeline().sadd(record, *names).expire(record, WRITERS_TTL).execute()


def read_writers(store: Store, jobs_or_drafts: Iterable[str]) -> set[str]:
    with faults():
        return {name.decode() for name in store.redis.sunion([key("writers", one) for one in jobs_or_drafts])}


def _digest(secret: str) -> str:
    # The secrets are 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _read(record: bytes) -> Grant:
    fields = json.loads(record)
    if fields["format"] != FORMAT:
        raise Fault(f"A token has format {fields['format']}, and this release reads {FORMAT}. Upgrade it.")
    return Grant.model_validate(fields)
