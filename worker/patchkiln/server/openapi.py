"""The parts of the OpenAPI document that FastAPI cannot see: bodies, problems and the token."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from patchkiln.client.problems import MEDIA_TYPE, Problem
from patchkiln.server.submissions import Decision, DraftStep, Opening, Submission

_REFERENCE = "#/components/schemas/{model}"


def _content(media_type: str, model: type[BaseModel]) -> dict[str, Any]:
    return {"content": {media_type: {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}}


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request was refused", **_content(MEDIA_TYPE, Problem)},
    "5XX": {"description": "Something of Patchkiln's failed; try again", **_content(MEDIA_TYPE, Problem)},
}


def takes(model: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"required": True, **_content("application/json", model)}}


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    models = (Submission, Opening, DraftStep, Decision, Problem)
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"security": [{"token": []}]}
