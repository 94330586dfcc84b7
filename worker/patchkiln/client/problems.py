"""Exceptions as problem details (RFC 9457), and back, so that both transports raise the same ones."""

from typing import Self

from patchkiln import errors
from patchkiln.results import Model

MEDIA_TYPE = "application/problem+json"
_TYPE_PREFIX = "urn:patchkiln:error:"
_STATUSES: dict[type[errors.PatchkilnError], int] = {
    errors.BadRequest: 400,
    errors.NotAllowed: 403,
    errors.UnknownRepository: 404,
    errors.UnknownJob: 404,
    errors.UnknownDraft: 404,
    errors.KeyReused: 409,
    errors.StaleDraft: 409,
    errors.WrongState: 409,
    errors.RequestTooLarge: 413,
    errors.QueueFull: 429,
    errors.Fault: 503,
    errors.StillOpen: 504,
}
_KINDS = {_TYPE_PREFIX + kind.__name__: kind for kind in _STATUSES}


class Problem(Model):
    type: str
    title: str
    status: int
    detail: str
    retry_after: float | None = None  # seconds

    @classmethod
    def of(cls, error: errors.PatchkilnError, status: int | None = None) -> Self:
        kind = next((kind for kind in type(error).__mro__ if kind in _STATUSES), errors.Fault)
        return cls(
            type=_TYPE_PREFIX + kind.__name__,
            title=kind.__name__,
            status=status or _STATUSES[kind],
            detail=str(error).encode(errors="backslashreplace").decode(),
            retry_after=error.retry_after if isinstance(error, errors.QueueFull) else None,
        )

    def error(self) -> errors.PatchkilnError:
        if self.retry_after is not None:
            return errors.QueueFull(self.detail, self.retry_after)
        return _KINDS.get(self.type, errors.BadRequest if self.status < 500 else errors.Fault)(self.detail)
