"""A store in S3. Endpoint, region and credentials come from the usual `AWS_*` variables."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from app.storage.base import CHUNK_BYTES, MissingFileError, OnBytes, StorageError


class S3Store:
    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        config = Config(connect_timeout=5, max_pool_connections=40, retries={"mode": "standard"})
        self._client = boto3.session.Session().client("s3", config=config)

    def put(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        with _as_storage_error():
            self._client.upload_file(str(path), self._bucket, self._prefix + key, Callback=on_bytes)

    def get(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _as_storage_error(missing=key):
            self._client.download_file(self._bucket, self._prefix + key, str(path), Callback=on_bytes)

    def stream(self, key: str, start: int, length: int) -> Iterator[bytes]:
        if not length:
            return iter(())
        with _as_storage_error(missing=key):
            span = f"bytes={start}-{start + length - 1}"
            return _pieces(self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, Range=span)["Body"])

    def delete(self, prefix: str) -> None:
        folder = {"Bucket": self._bucket, "Prefix": f"{self._prefix}{prefix}/"}
        with _as_storage_error():
            # The parts that a killed worker had sent are in no listing of objects, and are billed all the same.
            for upload in self._client.list_multipart_uploads(**folder).get("Uploads", []):
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"])
            for page in self._client.get_paginator("list_objects_v2").paginate(**folder):
                for stored in page.get("Contents", []):
                    self._client.delete_object(Bucket=self._bucket, Key=stored["Key"])

    def check(self) -> None:
        with _as_storage_error():
            self._client.head_bucket(Bucket=self._bucket)


def _pieces(body: Any) -> Iterator[bytes]:
    with closing(body), _as_storage_error():
        yield from body.iter_chunks(CHUNK_BYTES)


@contextmanager
def _as_storage_error(missing: str | None = None) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if missing and error.response["Error"]["Code"] in ("404", "NoSuchKey"):
            raise MissingFileError(missing) from error
        raise StorageError(error) from error
    except (BotoCoreError, Boto3Error) as error:
        raise StorageError(error) from error
