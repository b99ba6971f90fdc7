"""The API, as commands call it."""

import hashlib
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from app.core.errors import InvalidSpecError, Problem, QuantkilnError
from app.core.manifest import ManifestEntry, sha256_of
from app.core.spec import Spec
from app.settings import Settings, reveal

Document = dict[str, Any]

_PATIENCE_SECONDS = 300  # A job outlives a restart of the API, and so should whoever follows it.
_PASSING_STATUSES = (429, 502, 503, 504)


class Client:
    def __init__(self, url: str, key: str | None, *, trust_env: bool = True) -> None:
        if not key or not key.strip().isascii():
            hint = "Set it to a key from `quantkiln keys create` on the server."
            raise QuantkilnError("unauthorized", f"QUANTKILN_API_KEY holds no key for {url}.", hint)
        self._url = url if "://" in url else f"http://{url}"
        headers = {"Authorization": f"Bearer {key.strip()}"}
        try:
            timeout = httpx.Timeout(120, connect=10)
            self._http = httpx.Client(base_url=self._url, headers=headers, timeout=timeout, trust_env=trust_env)
        except httpx.InvalidURL as error:
            raise QuantkilnError("invalid_setting", f"QUANTKILN_URL is not a URL: {error}", "Correct it.") from None
        self._has_answered = False

    @classmethod
    def from_settings(cls, settings: Settings) -> "Client":
        if not settings.url:
            raise QuantkilnError("no_server", "QUANTKILN_URL is not set.", "Set it to the server's address.")
        return cls(settings.url, reveal(settings.api_key))

    def close(self) -> None:
        self._http.close()

    def plan(self, spec: Spec) -> Document:
        return self.call("POST", "/v1/plans", content=spec.model_dump_json())

    def submit(self, spec: Spec) -> Document:
        headers = {"Idempotency-Key": str(uuid.uuid4()), "Content-Type": "application/json"}
        return self.call("POST", "/v1/jobs", content=spec.model_dump_json(), headers=headers)

    def call(self, method: str, path: str, **options: Any) -> Document:
        document: Document = self.request(method, path, **options).json()
        return document

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                reply = self._http.request(method, path, **options)
                if reply.status_code not in _PASSING_STATUSES or not self._may_wait(deadline):
                    self._check(reply)
                    return reply
            except httpx.TransportError as error:
                if not self._may_wait(deadline):
                    raise self._unreachable(error) from None
            time.sleep(1)

    def download(self, artifact: Document, folder: Path, on_bytes: Callable[[int], None] = lambda _: None) -> None:
        """Each file is checked against the manifest before it gets its name. A broken transfer is resumed."""
        for entry in map(ManifestEntry.model_validate, artifact["files"]):
            target = folder / entry.path
            if not target.resolve().is_relative_to(folder.resolve()):
                raise QuantkilnError("invalid_manifest", f"{entry.path} leads out of {folder}.", "Check the server.")
            if target.is_file() and sha256_of(target) == entry.sha256:
                on_bytes(entry.size)
                continue
            partial = target.with_name(f"{target.name}.partial")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                url = f"/v1/artifacts/{artifact['id']}/files/{quote(entry.path)}"
                if self._fetch(url, partial, entry.size, on_bytes) != entry.sha256:
                    message = f"{entry.path} does not match its sha256."
                    raise QuantkilnError("download_corrupted", message, "Download it again, then check the store.")
                partial.replace(target)
            except OSError as error:
                hint = f"The server keeps the checkpoint as {artifact['id']}. Download it to another folder."
                raise QuantkilnError("output_unwritable", f"Cannot write {target}: {error.strerror}.", hint) from None
            finally:
                with suppress(OSError):
                    partial.unlink()

    def _fetch(self, url: str, path: Path, size: int, on_bytes: Callable[[int], None]) -> str:
        digest = hashlib.sha256()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with path.open("wb") as file:
            while (start := file.tell()) < size:
                try:
                    with self._http.stream("GET", url, headers={"Range": f"bytes={start}-"}) as reply:
                        if reply.is_success:
                            for piece in reply.iter_bytes():
                                file.write(piece)
                                digest.update(piece)
                                on_bytes(len(piece))
                            break
                        if reply.status_code not in _PASSING_STATUSES or not self._may_wait(deadline):
                            reply.read()
                            self._check(reply)
                except httpx.TransportError as error:
                    if file.tell() > start:
                        deadline = time.monotonic() + _PATIENCE_SECONDS
                    if not self._may_wait(deadline):
                        raise self._unreachable(error) from None
                time.sleep(1)
        return digest.hexdigest()

    def _may_wait(self, deadline: float) -> bool:
        return self._has_answered and time.monotonic() < deadline

    def _unreachable(self, error: Exception) -> QuantkilnError:
        hint = "Check QUANTKILN_URL, and that the server is running."
        return QuantkilnError("server_unreachable", f"{self._url} did not answer: {error}", hint)

    def _check(self, reply: httpx.Response) -> None:
        kind = reply.headers.get("Content-Type", "")
        if reply.is_success and not kind.startswith("text/html"):
            self._has_answered = True
        elif kind.startswith("application/problem+json"):
            body = reply.json()
            if body.get("problems"):
                raise InvalidSpecError([Problem(**problem) for problem in body["problems"]])
            raise QuantkilnError(body["code"], body["detail"], body["hint"])
        else:
            message = f"{self._url} answered HTTP {reply.status_code}, and not as Quantkiln does."
            raise QuantkilnError("unexpected_reply", message, "Check QUANTKILN_URL.")
