"""GitLab."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal
from urllib.parse import quote

from patchkiln.errors import Unavailable
from patchkiln.forges.api import ForgeRefused
from patchkiln.forges.forge import CommitStatus, Forge, PullRequest, edits, split_draft
from patchkiln.results import Model


class _MergeRequest(Model):
    iid: int
    web_url: str
    state: Literal["opened", "closed", "merged", "locked"]  # it is locked while it is being merged
    title: str
    description: str | None
    sha: str | None
    source_branch: str
    target_branch: str
    source_project_id: int | None
    target_project_id: int

    def value(self) -> PullRequest:
        return PullRequest(
            number=self.iid,
            url=self.web_url,
            state=self.state if self.state == "closed" or self.state == "merged" else "open",
            branch=self.source_branch if self.source_project_id == self.target_project_id else None,
            into=self.target_branch,
            head=self.sha,
            body=self.description or "",
            **split_draft(self.title),
        )


class GitLab(Forge):
    GIT_USER = "oauth2"

    def open_pull_requests(self, branch: str | None = None) -> list[PullRequest]:
        if branch is None:
            return list(self._list(state="opened"))
        return [pull for pull in self._list(source_branch=branch) if pull.branch and pull.state == "open"]

    def last_closed(self, branch: str, into: str | None) -> PullRequest | None:
        closed = (pull for pull in self._list(source_branch=branch) if pull.branch and pull.state != "open")
        return next((pull for pull in closed if into in (None, pull.into)), None)

    def create(self, branch: str, into: str, title: str, body: str, *, draft: bool) -> PullRequest:
        fields = {"source_branch": branch, "target_branch": into, "title": "Draft: " * draft + title}
        path = f"{self._path}/merge_requests"
        try:
            return self._api.read(_MergeRequest, "POST", path, fields | {"description": body}).value()
        except ForgeRefused as refusal:
            if re.search("source_branch.*does not exist", str(refusal)):  # its API can lag half a minute behind a push
                raise Unavailable(str(refusal)) from None
            raise

    def update(self, pull: PullRequest, title: str, body: str) -> None:
        self._api.send("PUT", f"{self._path}/merge_requests/{pull.number}", edits(pull, title, body, "description"))

    def add_labels(self, pull: PullRequest, labels: Sequence[str]) -> None:
        self._api.send("PUT", f"{self._path}/merge_requests/{pull.number}", {"add_labels": ",".join(labels)})

    def set_status(self, commit: str, branch: str, status: CommitStatus) -> None:
        state = "success" if status.passed else "failed"
        fields = {"state": state, "name": status.name, "description": status.description, "ref": branch}
        link = {"target_url": status.url} if status.url else {}
        try:
            self._api.send("POST", f"{self._path}/statuses/{commit}", fields | link)
        except ForgeRefused as refusal:
            if refusal.status == 409:  # another status of this commit is being written
                raise Unavailable(str(refusal)) from None
            raise

    @property
    def _path(self) -> str:
        return f"/projects/{quote(self._repo, safe='')}"

    def _list(self, **query: str) -> Iterator[PullRequest]:
        found = self._api.pages(list[_MergeRequest], f"{self._path}/merge_requests", per_page=100, **query)
        return map(_MergeRequest.value, found)
