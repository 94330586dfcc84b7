"""A browser's session cookie, and the guards against requests that another site makes it send."""

import hmac

from fastapi import Request, Response

from patchkiln.errors import NotAllowed
from patchkiln.server.tokens import SESSION_TTL


def _cookie_name(request: Request) -> str:
    # Browsers keep one set of cookies for all of a host's ports.
    return f"patchkiln-{request.scope['server'][1]}"


def session_of(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")


def set_session(request: Request, response: Response, session: str) -> None:
    """An empty session removes the cookie."""
    secure = request.scope["scheme"] == "https" or request.headers.get("Origin", "").startswith("https://")
    max_age = SESSION_TTL if session else 0
    response.set_cookie(_cookie_name(request), session, max_age, secure=secure, httponly=True, samesite="lax")


def form_token(request: Request) -> str:
    """What each form must send back. Only a page that was served to this session can know it."""
    secret = session_of(request) + request.headers.get("Authorization", "")
    return hmac.new(secret.encode(), b"form", "sha256").hexdigest()


def check_form_token(request: Request, given: str) -> None:
    if not hmac.compare_digest(given.encode(), form_token(request).encode()):
        raise NotAllowed("The form is not from this session. Load the page again.")


def check_origin(request: Request) -> None:
    """Browsers say where a request comes from. This also guards the sign-in form, which has no session yet."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site:
        foreign = site not in ("same-origin", "none")
    else:
        foreign = origin is not None and origin.partition("://")[2] != request.headers.get("Host")
    if foreign:
        raise NotAllowed("The form was sent from another site.")
