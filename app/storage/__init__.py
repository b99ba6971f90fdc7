"""Where checkpoints and data sets are kept: a folder, or S3."""

from pathlib import Path

from app.core.errors import QuantkilnError
from app.storage.base import MissingFileError, StorageError, Store
from app.storage.folder import FolderStore

__all__ = ["MissingFileError", "StorageError", "Store", "open_store"]


def open_store(url: str) -> Store:
    if url.startswith("s3://"):
        if "@" in url:  # The client would take them for part of the bucket's name, and quote them in every error.
            hint = "Use s3://BUCKET/PREFIX, with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            raise QuantkilnError("invalid_setting", "QUANTKILN_STORAGE_URL cannot hold credentials.", hint)
        try:
            from app.storage.s3 import S3Store
        except ImportError:
            hint = "Install Quantkiln with its `s3` extra."
            raise QuantkilnError("missing_dependency", "The S3 client is not installed.", hint) from None
        return S3Store(url)
    folder = Path(url.removeprefix("file://"))
    if not folder.is_absolute():
        hint = "Use s3://BUCKET/PREFIX or an absolute folder path."
        raise QuantkilnError("invalid_setting", "QUANTKILN_STORAGE_URL is not a supported URL.", hint)
    return FolderStore(folder)
