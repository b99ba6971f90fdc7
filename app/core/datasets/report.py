"""The `calibration` report."""

from app.core.datasets.facts import RowKind
from app.core.fields import Record


class CalibrationReport(Record):
    dataset: str
    config: str | None = None
    split: str | None = None
    column: str | None = None
    commit: str | None = None
    """The pinned commit of a Hub data set."""
    kind: RowKind
    samples: int
    """Fewer than the spec's when the text ran out, and none when the build needs no calibration."""
    max_length: int
    tokens: int
    seed: int
    sha256: str
    """The digest of the token ids, as little-endian int32."""
    held_out_samples: int = 0
    held_out_sha256: str | None = None
    """Builds with the same digest were measured on the same tokens."""
