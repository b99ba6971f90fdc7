"""The `calibration` report."""

from pydantic import BaseModel, ConfigDict

from app.core.datasets.facts import RowKind


class CalibrationReport(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    dataset: str
    config: str | None = None
    split: str | None = None
    column: str | None = None
    commit: str | None = None
    """Of a Hub data set."""
    kind: RowKind
    samples: int
    """Fewer than the spec's when the text ran out."""
    max_length: int
    tokens: int
    seed: int
    sha256: str
    """Of the token ids, as little-endian int32."""
    held_out_samples: int = 0
    held_out_sha256: str | None = None
    """Builds with the same digest were measured on the same tokens."""
