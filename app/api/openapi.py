"""What FastAPI cannot put into the OpenAPI document by itself: bodies read by hand, errors, headers and examples."""

import json
import re
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import models_json_schema

from app.api.errors import PROBLEM_TYPE, ProblemDocument
from app.core.spec import Spec
from app.services.webhooks.fields import EndpointChanges, NewEndpoint, NewTrigger, TriggerChanges

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_BY_HAND = (Spec, ProblemDocument, NewTrigger, TriggerChanges, NewEndpoint, EndpointChanges)


def complete_document(generated: Json) -> Json:
    # Pydantic names a generic `Page_Job_`, and a generated client would name its class so.
    document: Json = json.loads(re.sub(r"\bPage_(\w+?)_\b", r"\1Page", json.dumps(generated)))
    notes = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
    document["info"]["description"] = notes["description"]
    document["tags"] = notes["tags"]
    document["webhooks"] = {"message": {"post": _message_sent(notes)}}
    components = document["components"]
    components["schemas"] = _with_examples(_schemas_by_hand() | components["schemas"], notes["examples"])
    for schema in components["schemas"].values():
        _drop_unusable_defaults(schema)
    for name, header in notes["signatures"].items():
        components["securitySchemes"][name] = {"type": "apiKey", "in": "header", **header}
    for operations in document["paths"].values():
        for operation in operations.values():
            _complete_operation(operation, notes)
    return document


def _schemas_by_hand() -> Json:
    models = [(model, "validation") for model in _BY_HAND]
    _, found = models_json_schema(models, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
    schemas: Json = found["$defs"]
    return schemas


def _with_examples(schemas: Json, examples: Json) -> Json:
    for name, example in examples.items():
        schemas[name]["examples"] = [example]
        if page := schemas.get(f"{name}Page"):
            page |= {"title": f"{name}Page", "examples": [{"data": [example], "has_more": False}]}
    return dict(sorted(schemas.items()))


def _drop_unusable_defaults(schema: Json) -> None:
    """openapi-python-client leaves out a model whose field defaults to an object. The object's own defaults remain."""
    for field in schema.get("properties", {}).values():
        if "default" in field and isinstance(field["default"], dict | None):
            del field["default"]


def _complete_operation(operation: Json, notes: Json) -> None:
    responses = operation["responses"]
    if operation["operationId"] == "fire_trigger":
        operation["security"] = [{name: []} for name in notes["signatures"]]
        del responses["403"]
    own_headers = notes["headers_by_operation"].get(operation["operationId"], {})
    for status, response in responses.items():
        if names := [*notes["headers_by_status"].get(status, []), *own_headers.get(status, [])]:
            response["headers"] = _headers(names, notes)
        if PROBLEM_TYPE in response.get("content", {}) and (error := notes["errors"].get(status)):
            standard = {"type": "about:blank", "title": HTTPStatus(int(status)).phrase, "status": int(status)}
            response["content"][PROBLEM_TYPE]["example"] = standard | error
    any_other = {PROBLEM_TYPE: {"schema": {"$ref": _SCHEMAS + ProblemDocument.__name__}}}
    operation["responses"] = dict(sorted(responses.items())) | {"5XX": {"description": "A fault", "content": any_other}}


def _message_sent(notes: Json) -> Json:
    headers = _headers(["webhook-id", "webhook-timestamp", "webhook-signature"], notes)
    return {
        "operationId": "receive_message",
        "tags": ["webhooks"],
        "summary": "What an endpoint receives",
        "parameters": [{"name": name, "in": "header", "required": True, **rest} for name, rest in headers.items()],
        "requestBody": {"required": True, "content": {"application/json": {"schema": {"$ref": _SCHEMAS + "Message"}}}},
        "responses": {
            "2XX": {"description": "Delivered."},
            "410": {"description": "The endpoint is disabled."},
            "default": {"description": "It is sent again later, and no sooner than `Retry-After` asks."},
        },
    }


def _headers(names: Iterable[str], notes: Json) -> Json:
    return {name: {"description": notes["headers"][name], "schema": {"type": "string"}} for name in names}
