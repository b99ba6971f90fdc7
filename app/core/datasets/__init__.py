"""Calibration text: files as people have them, and the built-in source."""

from app.core.datasets.facts import DatasetFacts, inspect_dataset
from app.core.datasets.file import DatasetFile
from app.core.datasets.limits import MAX_BYTES, MAX_ROW_CHARACTERS
from app.core.datasets.samples import Chat, Sample

__all__ = ["MAX_BYTES", "MAX_ROW_CHARACTERS", "Chat", "DatasetFacts", "DatasetFile", "Sample", "inspect_dataset"]
