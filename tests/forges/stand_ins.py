"""GitHub and GitLab on loopback, each with one repository that it serves to git as well.

Each request is checked before it is answered. GitHub's are checked against models that githubkit generates from
GitHub's OpenAPI description, and so are the fields of the answers. GitLab's are checked against the parameters and
limits in its API documentation. A request that fails the check gets the vendor's error, and fails the test.
"""

import inspect
import json
import re
import secrets
import time
import typing
from dataclasses import dataclass, field
from email.utils import formatdate
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import jwt
from githubkit_schemas.v2022_11_28 import models
from githubkit_schemas.v2022_11_28.rest.pulls import PullsClient
from pydantic import BaseModel, TypeAdapter, ValidationError

from tests.git_servers import HttpsRemote, SmartHttp
from tests.support import git

PAGE = 2  # small, so that a few pull requests take several pages


class Answer(Exception):
    def __init__(self, status, body=None, headers=None):
        self.status, self.body, self.headers = status, body, headers or {}


@dataclass
class Pull:
    number: int
    branch: str
    into: str
    title: str
    body: str
    head: str
    state: str = "open"
    draft: bool = False
    from_fork: bool = False
    labels: list = field(default_factory=list)


class StandIn(HttpsRemote):
    def __init__(self, root, repo):
        super().__init__(root, _Handler)
        self.repo, self.PASSWORD = repo, f"token-{secrets.token_hex(12)}"
        (self.root / self.NAME).parent.mkdir(parents=True)
        (self.root / f"{self.NAME}.git").symlink_to(repo)
        self.pulls, self.statuses, self.requests, self.violations = [], {}, [], []
        self.before = self.after = lambda request: None  # each gets "METHOD path", and may raise an Answer

    @property
    def entry(self):
        """Its table in the operator's file."""
        forge = {"kind": self.KIND, "token": self.PASSWORD}
        return {"url": self.url(f"{self.NAME}.git"), "ca_file": self.ca_file, "forge": forge}

    @property
    def entry_of_folder(self):
        forge = self.entry["forge"] | {"api_url": self.url(self.API.lstrip("/"))}
        return self.entry | {"url": self.root / f"{self.NAME}.git", "forge": forge}

    @property
    def writes(self):
        return [request for request in self.requests if not request.startswith("GET")]

    def add_pull(self, branch, into="main", title="By a person", body="", **more):
        self.pulls.append(Pull(len(self.pulls) + 1, branch, into, title, body, self._tip(branch) or "0" * 40, **more))
        return self.pulls[-1]

    def fail_once(self, pattern, answer, when="before"):
        """Give that answer to the next request that matches. `when="after"` lets the request take effect first."""

        def fail(request):
            if re.search(pattern, request):
                setattr(self, when, lambda request: None)
                raise answer

        setattr(self, when, fail)

    def serve(self, method, target, headers, body):
        url = urlsplit(target)
        request = f"{method} {url.path.removeprefix(self.API)}"
        self.requests.append(request)
        self.before(request)
        self.authenticate(request, headers)
        if body and headers["Content-Type"] != "application/json":
            self.violate("the body is not declared as JSON")
        for pattern, action in self.routes().items():
            if found := re.fullmatch(pattern, request):
                answer = action(*found.groups(), **dict(parse_qsl(url.query)), **json.loads(body or "{}"))
                self.after(request)
                return answer
        raise self.NOT_FOUND

    def violate(self, problem):
        self.violations.append(f"{self.requests[-1]}: {problem}")
        raise Answer(self.INVALID, {"message": problem})

    def _tip(self, branch):
        return git(self.repo, "for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")

    def _open(self, branch, into):
        same = (pull for pull in self.pulls if (pull.branch, pull.into, pull.state) == (branch, into, "open"))
        return next((pull for pull in same if not pull.from_fork), None)

    def _page(self, pulls, query):
        page, newest = int(query.get("page", 1)), pulls[::-1]
        more = {"Link": f'<https://127.0.0.1/?page={page + 1}>; rel="next"'} if page * PAGE < len(newest) else {}
        return Answer(200, [self.shown(pull) for pull in newest[(page - 1) * PAGE : page * PAGE]], more)

    def _head(self, pull):
        if pull.state == "open" and not pull.from_fork:
            pull.head = self._tip(pull.branch)
        return pull.head

    def _has(self, commit):
        return "missing" not in git(self.repo, "cat-file", "--batch-check", data=commit.encode())


class _Handler(SmartHttp):
    def do_GET(self):
        forge = self.server.remote
        if not self.path.startswith(forge.API):
            return super().do_GET()
        try:
            answer = forge.serve(self.command, self.path, self.headers, self._body())
        except Answer as raised:
            answer = raised
        except Exception as error:
            forge.violations.append(repr(error))
            raise
        if answer.status is None:  # the connection breaks
            self.close_connection = True
            return None
        return self._reply(answer.status, answer.headers, json.dumps(answer.body).encode())

    do_POST = do_PUT = do_PATCH = do_GET


class GitHub(StandIn):
    KIND, API, NAME, USER, INVALID = "github", "/api/v3", "acme/shop", "x-access-token", 422
    NOT_FOUND = Answer(404, {"message": "Not Found"})
    FORBIDDEN = Answer(403, {"message": "Resource not accessible by integration"})
    APP_ID, INSTALLATION = "1234", 56
    app_key = None  # the public key of an App that is installed

    @staticmethod
    def rate_limited(seconds):
        return Answer(403, {"message": "You have exceeded a secondary rate limit."}, {"Retry-After": seconds})

    @staticmethod
    def used_up(seconds):
        reset = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + seconds}
        return Answer(403, {"message": "API rate limit exceeded for installation ID 56."}, reset)

    def routes(self):
        repo = f"/repos/{self.NAME}"
        return {
            f"GET {repo}": lambda: Answer(200, self._as(models.FullRepository, {"id": 1})),
            f"GET {repo}/installation": lambda: Answer(200, self._as(models.Installation, {"id": self.INSTALLATION})),
            f"POST /app/installations/{self.INSTALLATION}/access_tokens": self.make_token,
            f"GET {repo}/pulls": self.list,
            f"POST {repo}/pulls": self.create,
            rf"PATCH {repo}/pulls/(\d+)": self.update,
            rf"POST {repo}/issues/(\d+)/labels": self.label,
            rf"POST {repo}/statuses/(\w+)": self.set_status,
        }

    def authenticate(self, request, headers):
        if not headers["User-Agent"] or headers["X-GitHub-Api-Version"] != PullsClient._REST_API_VERSION:
            self.violate("it needs a User-Agent, and the API version whose schema is checked")
        token = (headers["Authorization"] or "").removeprefix("Bearer ")
        if "installation" not in request:
            if token != self.PASSWORD:
                raise Answer(401, {"message": "Bad credentials"})
            return
        if not self.app_key:
            raise self.NOT_FOUND
        try:
            claims = jwt.decode(token, self.app_key, ["RS256"], issuer=self.APP_ID, options={"require": ["iat", "exp"]})
        except jwt.PyJWTError:
            raise Answer(401, {"message": "A JSON web token could not be decoded"}) from None
        if claims["exp"] > time.time() + 600:
            self.violate("'Expiration time' claim ('exp') is too far in the future")

    def make_token(self, **body):
        """Only the newest token works, as if the others had expired."""
        self._check(models.AppInstallationsInstallationIdAccessTokensPostBody, body)
        self.PASSWORD = f"ghs_{secrets.token_urlsafe(390)}"
        expires_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        return Answer(201, self._as(models.InstallationToken, {"token": self.PASSWORD, "expires_at": expires_at}))

    def list(self, **query):
        known = inspect.signature(PullsClient.list).parameters
        for name, value in query.items():
            if name not in known:
                self.violate(f"{name} is no parameter")
            TypeAdapter(eval(known[name].annotation, vars(inspect.getmodule(PullsClient)))).validate_python(value)
        owner, _, branch = query.get("head", "").rpartition(":")  # GitHub ignores a head with no owner
        return self._page(
            [
                pull
                for pull in self.pulls
                if query.get("state", "open") in ("all", "open" if pull.state == "open" else "closed")
                and query.get("base", pull.into) == pull.into
                and (not owner or (owner, branch, False) == ("acme", pull.branch, pull.from_fork))
            ],
            query,
        )

    def create(self, **body):
        self._check(models.ReposOwnerRepoPullsPostBody, body)
        branch, into = body["head"], body["base"]
        for name in ("head", "base"):
            if not self._tip(body[name]):
                self._invalid(field=name, code="invalid")
        if self._open(branch, into):
            self._invalid(code="custom", message=f"A pull request already exists for acme:{branch}.")
        if not git(self.repo, "rev-list", f"{into}..{branch}"):
            self._invalid(code="custom", message=f"No commits between {into} and {branch}")
        pull = self.add_pull(branch, into, body["title"], body["body"], draft=body["draft"])
        return Answer(201, self.shown(pull, models.PullRequest))

    def update(self, number, **body):
        self._check(models.ReposOwnerRepoPullsPullNumberPatchBody, body)
        vars(self.pulls[int(number) - 1]).update(body)
        return Answer(200, self.shown(self.pulls[int(number) - 1], models.PullRequest))

    def label(self, number, **body):
        self._check(models.ReposOwnerRepoIssuesIssueNumberLabelsPostBodyOneof0, body)
        pull = self.pulls[int(number) - 1]
        pull.labels = sorted({*pull.labels, *body["labels"]})
        return Answer(200, [{"name": name} for name in pull.labels])

    def set_status(self, commit, **body):
        self._check(models.ReposOwnerRepoStatusesShaPostBody, body)
        if not self._has(commit):
            raise Answer(422, {"message": f"No commit found for SHA: {commit}"})
        status = body["state"] == "success", body["description"], body.get("target_url")
        self.statuses.setdefault(commit, {})[body["context"]] = status
        return Answer(201, {"id": 1})

    def shown(self, pull, model=models.PullRequestSimple):
        return self._as(
            model,
            {
                "number": pull.number,
                "html_url": f"https://127.0.0.1/{self.NAME}/pull/{pull.number}",
                "state": "open" if pull.state == "open" else "closed",
                "merged_at": "2026-01-01T00:00:00Z" if pull.state == "merged" else None,
                "title": pull.title,
                "body": pull.body or None,
                "head": {"ref": pull.branch, "sha": self._head(pull), "repo": {"id": 2 if pull.from_fork else 1}},
                "base": {"ref": pull.into, "sha": self._tip(pull.into), "repo": {"id": 1}},
            },
        )

    def _check(self, model, body):
        try:
            model.model_validate(body, extra="forbid", strict=True)
        except ValidationError as error:
            self.violate(str(error))
        for name, most in (("title", 256), ("body", 65_536), ("description", 140)):
            if len(body.get(name) or "") > most:
                self.violate(f"{name} is too long (maximum is {most} characters)")

    def _as(self, model, fields):
        """A part of an answer, every field of which the schema has, with that type."""
        for name, value in fields.items():
            kind = model.model_fields[name].annotation
            if isinstance(value, dict):
                kinds = (kind, *typing.get_args(kind))
                self._as(next(one for one in kinds if inspect.isclass(one) and issubclass(one, BaseModel)), value)
            else:
                TypeAdapter(kind).validate_python(value)
        return fields

    def _invalid(self, **error):
        raise Answer(422, {"message": "Validation Failed", "errors": [{"resource": "PullRequest", **error}]})


class GitLab(StandIn):
    KIND, API, NAME, USER, INVALID = "gitlab", "/api/v4", "team/shop", "oauth2", 400
    NOT_FOUND = Answer(404, {"message": "404 Project Not Found"})
    FORBIDDEN = Answer(403, {"message": "403 Forbidden"})
    # From the pages on merge requests and commits: the parameters that matter here, with their values or their length.
    LIST = {
        "state": ("all", "opened", "closed", "locked", "merged"),
        "source_branch": 255,
        "target_branch": 255,
        "page": 9,
        "per_page": tuple(map(str, range(1, 101))),
    }
    CREATE = {"source_branch": 255, "target_branch": 255, "title": 255, "description": 1_048_576, "labels": 10_000}
    UPDATE = {"title": 255, "description": 1_048_576, "add_labels": 10_000, "state_event": ("close", "reopen")}
    STATUS = {
        "state": ("pending", "running", "success", "failed", "canceled", "skipped"),
        **dict.fromkeys(("ref", "name", "context", "target_url", "description"), 255),
    }

    @staticmethod
    def rate_limited(seconds):
        return Answer(429, "Retry later", {"Retry-After": formatdate(time.time() + seconds, usegmt=True)})

    @staticmethod
    def used_up(seconds):
        return Answer(429, "Retry later", {"RateLimit-Remaining": 0, "RateLimit-Reset": int(time.time()) + seconds})

    def routes(self):
        project = f"/projects/{quote(self.NAME, safe='')}"
        assert unquote(project) != project
        return {
            f"GET {project}": lambda: Answer(200, {"id": 1}),
            f"GET {project}/merge_requests": self.list,
            f"POST {project}/merge_requests": self.create,
            rf"PUT {project}/merge_requests/(\d+)": self.update,
            rf"POST {project}/statuses/(\w+)": self.set_status,
        }

    def authenticate(self, request, headers):
        if headers["Authorization"] != f"Bearer {self.PASSWORD}":
            raise Answer(401, {"message": "401 Unauthorized"})

    def list(self, **query):
        self._check(self.LIST, query)
        wanted = {name: value for name, value in query.items() if "page" not in name and value != "all"}
        return self._page([pull for pull in self.pulls if wanted.items() <= self.shown(pull).items()], query)

    def create(self, **body):
        self._check(self.CREATE, body, "source_branch", "target_branch", "title")
        branch, into = body["source_branch"], body["target_branch"]
        if not self._tip(branch):
            raise Answer(400, {"message": {"source_branch": ["does not exist"]}})
        if other := self._open(branch, into):
            message = f"Another open merge request already exists for this source branch: !{other.number}"
            raise Answer(409, {"message": [message]})
        pull = self.add_pull(branch, into)
        self._edit(pull, body)
        return Answer(201, self.shown(pull))

    def update(self, number, **body):
        self._check(self.UPDATE, body)
        if not body:
            self.violate("at least one parameter must be provided")
        self._edit(self.pulls[int(number) - 1], body)
        return Answer(200, self.shown(self.pulls[int(number) - 1]))

    def set_status(self, commit, **body):
        self._check(self.STATUS, body, "state")
        if not self._has(commit):
            raise Answer(404, {"message": "404 Commit Not Found"})
        status = body["state"] == "success", body["description"], body.get("target_url")
        self.statuses.setdefault(commit, {})[body["name"]] = status
        return Answer(201, {"id": 1})

    def shown(self, pull):
        return {
            "iid": pull.number,
            "web_url": f"https://127.0.0.1/{self.NAME}/-/merge_requests/{pull.number}",
            "state": "opened" if pull.state == "open" else pull.state,
            "title": "Draft: " * pull.draft + pull.title,
            "description": pull.body or None,
            "sha": self._head(pull),
            "source_branch": pull.branch,
            "target_branch": pull.into,
            "source_project_id": 2 if pull.from_fork else 1,
            "target_project_id": 1,
        }

    def _edit(self, pull, body):
        if "title" in body:
            pull.title, pull.draft = body["title"].removeprefix("Draft: "), body["title"].startswith("Draft: ")
        if "description" in body:
            pull.body = body["description"].replace("\r", "").strip()
            if action := re.search(r"^/\w+", pull.body, re.M):  # stricter than GitLab, which passes over code blocks
                self.violate(f"it would run the quick action {action[0]}")
        pull.labels = sorted({*pull.labels, *filter(None, body.get("add_labels", "").split(","))})

    def _check(self, parameters, given, *required):
        for name in required:
            if not given.get(name):
                self.violate(f"{name} is missing")
        for name, value in given.items():
            rule = parameters.get(name, ())
            if not (isinstance(value, str) and (len(value) <= rule if isinstance(rule, int) else value in rule)):
                self.violate(f"{name} does not have a valid value")
