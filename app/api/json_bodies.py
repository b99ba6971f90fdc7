"""JSON bodies that are read only after the key has been checked. FastAPI would read and parse them before."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from app.api.bodies import MAX_BODY_BYTES, limited_body

Model = TypeVar("Model", bound=BaseModel)


def json_body(model: type[Model]) -> Callable[[Request], Awaitable[Model]]:
    async def read(request: Request) -> Model:
        raw = await limited_body(request, MAX_BODY_BYTES, "Send only the fields of the resource.")
        try:
            return await run_in_threadpool(model.model_validate_json, raw)
        except ValidationError as error:
            raise RequestValidationError([{**item, "loc": ("body", *item["loc"])} for item in error.errors()]) from None

    return read


def json_body_docs(model: type[BaseModel]) -> dict[str, Any]:
    """Describe the body for the route's `openapi_extra`. Name the model in `app.api.openapi` too."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
