"""The schemas that FastAPI cannot find by itself, because routes read their bodies and write their errors by hand."""

from typing import Any

from pydantic.json_schema import models_json_schema

from app.api.errors import ProblemDocument
from app.core.spec import Spec


def add_schemas(document: dict[str, Any]) -> dict[str, Any]:
    models = [(model, "validation") for model in (Spec, ProblemDocument)]
    _, found = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    components = document["components"]
    components["schemas"] = dict(sorted((found["$defs"] | components["schemas"]).items()))
    return document
