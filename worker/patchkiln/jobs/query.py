"""Which jobs a caller wants listed, and the dates that people write for that."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from patchkiln.jobs.fields import Branch, Line, Strict
from patchkiln.results import Status

Moment = str | float | date  # a datetime is a date too

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400}
_AGO = re.compile(r"(\d{1,6}(?:\.\d+)?) *(s|m|h|d|w|(?:sec|min|second|minute|hour|day|week)s?)(?: +ago)?", re.ASCII)
_EPOCH = re.compile(r"0|\d{9,11}|\d{1,11}\.\d+", re.ASCII)  # eight digits are a date
_LATEST = 1e10
_DAYS_AGO = {"today": 0, "yesterday": 1}
_DATES = "2027-01-31, '2027-01-31 14:30', today, yesterday or '3 hours ago'"


class JobQuery(Strict):
    repo: Line | None = None
    branch: Branch | None = None
    status: Status | None = None
    draft: Line | None = Field(default=None, description="Only the steps of this draft.")
    since: float | None = Field(default=None, description=f"Such as {_DATES}. UTC unless it names a zone.")
    until: float | None = Field(default=None, description="Like `since`. A date with no time includes that day.")
    fold: bool = Field(default=False, description="Give each draft one row: its newest step that matches.")
    limit: int = Field(default=50, ge=0)
    before: Annotated[float, Field(ge=0, le=1e11)] | None = Field(
        default=None, description="For the next page: the last job's `submitted_at`."
    )

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, fields: Any) -> Any:
        """A form sends the fields that were left empty too."""
        return {name: value for name, value in fields.items() if value != ""}

    @field_validator("since", "until", mode="before", json_schema_input_type=str | None)
    @classmethod
    def _in_utc(cls, moment: Moment | None, info: ValidationInfo) -> float | None:
        return seconds(moment, UTC, end_of_day=info.field_name == "until")


def seconds(moment: Moment | None, zone: tzinfo | None, *, end_of_day: bool) -> float | None:
    """Since the epoch. `zone` is for a moment that names none, and None is this machine's. Raises ValueError."""
    if moment is None:
        return None
    with suppress(ValueError, OverflowError, TypeError):
        value = _parse(moment.strip(), zone) if isinstance(moment, str) else moment
        if isinstance(value, date) and not isinstance(value, datetime):
            value = datetime.combine(value + timedelta(days=end_of_day), datetime.min.time())
        if isinstance(value, datetime):
            value = value.replace(tzinfo=value.tzinfo or zone).timestamp()
        if abs(value) < 1e12:
            return round(min(max(0.0, value), _LATEST), 6)
    raise ValueError(f"{moment!r:.100} is not a date; write one such as {_DATES}")


def _parse(text: str, zone: tzinfo | None) -> float | date:
    if text.lower() in _DAYS_AGO:
        return datetime.now(zone).date() - timedelta(days=_DAYS_AGO[text.lower()])
    if text.lower() == "now":
        return time.time()
    if ago := _AGO.fullmatch(text.lower()):
        return time.time() - float(ago[1]) * next(size for unit, size in _UNITS.items() if unit[0] == ago[2][0])
    if _EPOCH.fullmatch(text):
        return float(text)
    with suppress(ValueError):
        return date.fromisoformat(text)
    return datetime.fromisoformat(text)
