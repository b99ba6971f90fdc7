"""The base of every view. It stands alone because a job's view imports the transitions, and those import webhooks'."""

from pydantic import BaseModel, ConfigDict


class View(BaseModel):
    model_config = ConfigDict(
        from_attributes=True, use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )
