"""What a user says about a trigger or an endpoint."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.json_schema import SkipJsonSchema

from app.core.errors import InvalidSpecError
from app.core.spec import Spec
from app.core.spec.files import decode_spec
from app.core.webhooks import EventType, TriggerKind, decode_secret

_MIN_KEY_BYTES = 16


def _as_job_spec(value: Any) -> Spec:
    """With the limits and messages of a job's spec. Text is read as a spec file."""
    if isinstance(value, Spec):
        return value
    try:
        return decode_spec((value if isinstance(value, str) else json.dumps(value)).encode())
    except InvalidSpecError as error:
        inside = [p.model_copy(update={"field": f"spec.{p.field}" if p.field else "spec"}) for p in error.problems]
        raise InvalidSpecError(inside) from None


def _signing_secret(secret: str) -> str:
    if len(decode_secret(secret) or b"") < _MIN_KEY_BYTES:
        raise ValueError(f"Give whsec_ and at least {_MIN_KEY_BYTES} bytes in base64, or leave it out to have one made")
    return secret


LeftOut = SkipJsonSchema[None]
Name = Annotated[str, Field(max_length=200)]
Ref = Annotated[str, Field(max_length=256, pattern=r"^[^\x00-\x20]+$")]
# Printable ASCII with no space at an end: anything else would not survive as a header.
TriggerSecret = Annotated[str, Field(max_length=256, pattern=r"^[!-~]([ -~]*[!-~])?$")]
TriggerSpec = Annotated[Spec, BeforeValidator(_as_job_spec)]
Url = Annotated[str, Field(min_length=1, max_length=2048)]
Events = Annotated[list[EventType | Literal["*", "job.*"]], Field(min_length=1, max_length=20)]
EndpointSecret = Annotated[str, Field(max_length=256), AfterValidator(_signing_secret)]


def _fields(example: dict[str, Any]) -> ConfigDict:
    return ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        json_schema_extra={"examples": [example]},
    )


class NewTrigger(BaseModel):
    model_config = _fields(
        {"kind": "huggingface", "ref": "main", "spec": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}}
    )

    kind: TriggerKind
    spec: TriggerSpec
    secret: TriggerSecret | None = Field(default=None, repr=False)
    """Unset: one is made, and shown in the reply alone."""
    ref: Ref | None = None
    """A branch or tag, short or in full, with `*` for any text. Unset: the default branch."""
    revision_from_ref: bool = False
    """GitHub only: build the Hub branch or tag that has the name of the GitHub one."""
    name: Name = ""
    enabled: bool = True


class _Changes(BaseModel):
    @field_validator("*", mode="before")
    @classmethod
    def _not_null(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None and info.field_name != "ref":
            raise ValueError("It cannot be null. Leave it out to keep its value")
        return value


class TriggerChanges(_Changes):
    """A field that is left out keeps its value."""

    model_config = _fields({"ref": "refs/tags/v*"})

    spec: TriggerSpec | LeftOut = None
    secret: TriggerSecret | LeftOut = Field(default=None, repr=False)
    ref: Ref | None = None
    """Null: the default branch."""
    revision_from_ref: bool | LeftOut = None
    name: Name | LeftOut = None
    enabled: bool | LeftOut = None


class NewEndpoint(BaseModel):
    model_config = _fields({"url": "https://ci.example.com/quantkiln", "events": ["job.succeeded", "job.failed"]})

    url: Url
    events: Events = ["*"]
    secret: EndpointSecret | None = Field(default=None, repr=False)
    """Unset: one is made, and shown in the reply alone."""
    name: Name = ""
    enabled: bool = True


class EndpointChanges(_Changes):
    """A field that is left out keeps its value."""

    model_config = _fields({"enabled": False})

    url: Url | LeftOut = None
    events: Events | LeftOut = None
    secret: EndpointSecret | LeftOut = Field(default=None, repr=False)
    name: Name | LeftOut = None
    enabled: bool | LeftOut = None
