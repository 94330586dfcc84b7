"""The review page: its routes, its session cookie, and its guards against cross-site requests."""

import hmac
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, get_args
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

from patchkiln.client.candidates import candidate_of, fetch_bundle
from patchkiln.client.job import Job
from patchkiln.errors import NotAllowed, PatchkilnError, StillOpen
from patchkiln.jobs.query import JobQuery
from patchkiln.queue.tokens import SESSION_TTL, Grant, Tokens
from patchkiln.results import JobResult, Status
from patchkiln.server.api import SMALL_BODY, LastEventId, PageOfJobs, VisibleJob, Who, follow, read_body
from patchkiln.server.caller import Caller
from patchkiln.server.submissions import Decision, validate
from patchkiln.server.views import fill_template, plain_log
from patchkiln.text import describe_event

DIFF_WAIT = 5.0
_JOB_PATH = re.compile(r"/jobs/\w+", re.ASCII)
_PAGE_PATHS = re.compile(r"/(|sign-in|sign-out|jobs/.*)", re.DOTALL)

router = APIRouter()


def is_page(request: Request) -> bool:
    return _PAGE_PATHS.fullmatch(request.scope["path"]) is not None


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    caller = getattr(request.state, "caller", None)
    values |= {"grant": caller and caller.grant, "csrf": _form_token(request)}
    return HTMLResponse(fill_template(template, values), status)


async def _form(request: Request) -> dict[str, str]:
    _check_origin(request)
    return dict(parse_qsl((await read_body(request, SMALL_BODY)).decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_form)]


async def _guarded_form(request: Request, form: Form) -> dict[str, str]:
    _check_form_token(request, form.pop("csrf", ""))
    return form


GuardedForm = Annotated[dict[str, str], Depends(_guarded_form)]


@router.get("/")
def show_queue(request: Request, caller: Who, query: Annotated[PageOfJobs, Query()]) -> Response:
    filters = {name: value for name, value in request.query_params.items() if value}  # as they were typed
    fold = query.fold if "fold" in filters else not query.draft
    jobs = caller.jobs(query.model_copy(update={"fold": fold, "limit": query.limit + 1}))
    return render(
        request,
        "queue.html",
        open_jobs=caller.open_jobs(),
        awaiting=[] if filters else caller.jobs(JobQuery(status="awaiting_approval")),
        jobs=jobs[: query.limit],
        has_more=len(jobs) > query.limit,
        filters=filters,
        statuses=get_args(Status),
        workers=caller.workers(),
    )


@router.get("/jobs/{job_id}")
def show_job(request: Request, job_id: str, caller: Who) -> Response:
    job = caller.look(job_id)
    caller.grant.need("read")
    return render(
        request,
        "job.html",
        job=job,
        brief=caller.transport.brief(job.job_id),
        objection=caller.objection(job) if job.status == "awaiting_approval" else None,
        **_diff(caller, job),
    )


@router.get("/jobs/{job_id}/bundle")
def download_bundle(job_id: str, caller: Who) -> Response:
    job = caller.look(job_id)
    caller.grant.need("read")
    headers = {"Content-Disposition": f'attachment; filename="{job.job_id}.bundle"'}
    bundle = fetch_bundle(caller.transport, job.repo, candidate_of(job))
    return Response(bundle, media_type="application/octet-stream", headers=headers)


@router.get("/jobs/{job_id}/waiting", response_class=PlainTextResponse)
def show_waiting(job_id: str, caller: Who) -> str:
    """What an open job waits for. No event tells of a change in that, so the job's page asks."""
    job = caller.look(job_id)
    return plain_log(job.summary) if job.waiting_for else ""


@router.get("/jobs/{job_id}/live", response_class=EventSourceResponse)
async def stream_job(job: VisibleJob, caller: Who, after: LastEventId = "0") -> AsyncIterator[ServerSentEvent]:
    """The live log, and each change of status, at which the page reloads."""
    async for event in follow(caller, job, after):
        match event.type:
            case "status":
                # Events are replayed from the start, so it is the present status that counts.
                yield ServerSentEvent(id=event.id, event="status", data=(await job.status()).status)
            case "log":
                yield ServerSentEvent(id=event.id, event="log", data=plain_log(event.data["text"]))
            case "failure":
                yield ServerSentEvent(id=event.id, event="mark", data=plain_log(describe_event(event)))
            case _:
                line = " ".join(str(value) for value in event.data.values())
                yield ServerSentEvent(id=event.id, event="mark", data=plain_log(line))


@router.post("/jobs/{job_id}/{answer}")
def answer_job(job_id: str, answer: Literal["approve", "deny", "cancel"], caller: Who, form: GuardedForm) -> Response:
    if answer == "cancel":
        caller.cancel(job_id)
    else:
        decision = validate(Decision, form)
        caller.decide(job_id, decision.candidate, answer == "approve", decision.note.replace("\r\n", "\n"))
    return RedirectResponse(f"/jobs/{job_id}", 303)


@router.get("/sign-in")
def show_sign_in(request: Request, code: str | None = None) -> Response:
    if code is None:
        return render(request, "sign_in.html", goal="/")
    return _sign_in(request, _tokens(request).use_link(code), "/", "That link has been used, or has expired.")


@router.post("/sign-in")
def sign_in(request: Request, form: Form) -> Response:
    grant, goal = _tokens(request).find(form.get("token", "").strip()), form.get("goal", "")
    return _sign_in(request, grant, goal if _JOB_PATH.fullmatch(goal) else "/", "That token is wrong or revoked.")


@router.post("/sign-out")
def sign_out(request: Request, _: GuardedForm) -> Response:
    _tokens(request).end_session(session_of(request))
    response = RedirectResponse("/sign-in", 303)
    _set_session(request, response, "")
    return response


def _sign_in(request: Request, grant: Grant | None, goal: str, complaint: str) -> Response:
    if grant is None:
        return render(request, "sign_in.html", 401, goal=goal, complaint=complaint)
    response = RedirectResponse(goal, 303)
    _set_session(request, response, _tokens(request).new_session(grant))
    return response


def _tokens(request: Request) -> Tokens:
    tokens: Tokens = request.app.state.tokens
    return tokens


def _diff(caller: Caller, job: JobResult) -> dict[str, Any]:
    try:
        return {"diff": Job(caller.transport, job.job_id).diff(DIFF_WAIT) if job.candidate else ""}
    except StillOpen:
        return {"no_diff": "No worker answered in time. Load the page again."}
    except PatchkilnError as error:
        return {"no_diff": str(error)}


# Sessions, and the guards against requests that another site makes a browser send.


def _cookie_name(request: Request) -> str:
    # Browsers keep one set of cookies for all of a host's ports.
    return f"patchkiln-{request.scope['server'][1]}"


def session_of(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")


def _set_session(request: Request, response: Response, session: str) -> None:
    """An empty session removes the cookie."""
    secure = request.scope["scheme"] == "https" or request.headers.get("Origin", "").startswith("https://")
    max_age = SESSION_TTL if session else 0
    response.set_cookie(_cookie_name(request), session, max_age, secure=secure, httponly=True, samesite="lax")


def _form_token(request: Request) -> str:
    """What each form must send back. Only a page that was served to this session can know it."""
    secret = session_of(request) + request.headers.get("Authorization", "")
    return hmac.new(secret.encode(), b"form", "sha256").hexdigest()


def _check_form_token(request: Request, given: str) -> None:
    if not hmac.compare_digest(given.encode(), _form_token(request).encode()):
        raise NotAllowed("The form is not from this session. Load the page again.")


def _check_origin(request: Request) -> None:
    """Browsers say where a request comes from. This also guards the sign-in form, which has no session yet."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site:
        foreign = site not in ("same-origin", "none")
    else:
        foreign = origin is not None and origin.partition("://")[2] != request.headers.get("Host")
    if foreign:
        raise NotAllowed("The form was sent from another site.")
