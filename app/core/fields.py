"""The two bases of the core's pydantic models. Both publish their attribute docstrings in the API's schema."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Record(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)
