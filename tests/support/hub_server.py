"""A stand-in for the Hugging Face Hub on loopback, answering what huggingface_hub 1 and 2 and datasets ask.

It keeps repositories in memory. Large files arrive by Git LFS; Xet is not spoken, so clients need HF_HUB_DISABLE_XET.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

WRITE_TOKEN = "hf_test_may_write"
_REPO = r"(?P<repo>[\w.-]+/[\w.-]+?)"


@dataclass
class Repo:
    files: dict[str, bytes]
    private: bool = False
    titles: list[str] = field(default_factory=lambda: ["initial commit"])

    @property
    def sha(self):
        return hashlib.sha1(repr((sorted(self.files), self.titles)).encode()).hexdigest()


class RefusalError(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


class Hub:
    def __init__(self):
        self.url = None
        self.repos = {}
        self.large_files = {}
        self.downloaded = set()
        self.refuse_commits = False

    def environment(self, home):
        return {
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }

    def answer(self, method, path, query, headers, body):
        routes = [
            ("POST", "/api/repos/create", self._create),
            ("POST", "/api/validate-yaml", self._validate),
            ("POST", f"/api/models/{_REPO}/preupload/main", self._preupload),
            ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", self._batch),
            ("PUT", r"/lfs/(?P<oid>\w+)", self._put),
            ("POST", f"/api/models/{_REPO}/commit/main", self._commit),
            ("GET", f"/api/models/{_REPO}/commits/main", self._commits),
            ("GET", rf"/api/(?:models|datasets)/{_REPO}(?:/revision/\w+)?", self._info),
            ("GET", rf"/api/datasets/{_REPO}/tree/\w+/?(?P<folder>.*)", self._tree),
            ("POST", rf"/api/datasets/{_REPO}/paths-info/\w+", self._paths_info),
            ("GET", rf"/datasets/{_REPO}/resolve/\w+/(?P<name>.+)", self._resolve),
        ]
        writes = method == "POST" and "/datasets/" not in path
        if writes and headers.get("Authorization") != f"Bearer {WRITE_TOKEN}" and "validate" not in path:
            raise RefusalError(401, "Invalid credentials in Authorization header")
        for verb, pattern, handler in routes:
            if verb == method.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                if "repo" in match.groupdict() and match["repo"] not in self.repos:
                    raise RefusalError(404, "Repository not found", "RepoNotFound")
                return handler(body=body, query=query, method=method, **match.groupdict())
        raise RefusalError(404, f"The stand-in has no route {method} {path}")

    def _create(self, body, **_):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        if name in self.repos:
            return 409, {"error": "You already created this model repo", "url": f"{self.url}/{name}"}, {}
        private = asked.get("private", False) or asked.get("visibility") == "private"
        self.repos[name] = Repo({".gitattributes": b"*.safetensors filter=lfs\n"}, private)
        return 200, {"url": f"{self.url}/{name}"}, {}

    def _validate(self, body, **_):
        fields = yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", fields.get("base_model", "none")):
            return 400, {"errors": [{"message": '"base_model" is not valid'}], "warnings": []}, {}
        return 200, {"errors": [], "warnings": []}, {}

    def _preupload(self, repo, body, **_):
        ignored = self.repos[repo].files.get(".gitignore", b"").decode().split()
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if file["path"].endswith(".safetensors") else "regular",
                "shouldIgnore": any(fnmatch(file["path"], pattern) for pattern in ignored),
            }
            for file in json.loads(body)["files"]
        ]
        return 200, {"files": files}, {}

    def _batch(self, body, **_):
        objects = json.loads(body)["objects"]
        for item in objects:
            if item["oid"] not in self.large_files:
                item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
        return 200, {"transfer": "basic", "objects": objects}, {}

    def _put(self, oid, body, **_):
        if hashlib.sha256(body).hexdigest() != oid:
            raise RefusalError(400, "The content does not match its oid")
        self.large_files[oid] = body
        return 200, {}, {}

    def _commit(self, repo, body, **_):
        if self.refuse_commits:
            raise RefusalError(503, "The Hub is down for maintenance")
        header, *operations = map(json.loads, body.splitlines())
        stored = self.repos[repo]
        if header["value"].get("parentCommit", stored.sha) != stored.sha:
            raise RefusalError(412, "A commit has happened since")
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "deletedFile":
                del stored.files[value["path"]]
            elif kind == "lfsFile":
                stored.files[value["path"]] = self.large_files[value["oid"]]
            else:
                stored.files[value["path"]] = base64.b64decode(value["content"])
        stored.titles.append(header["value"]["summary"])
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{stored.sha}", "commitOid": stored.sha}, {}

    def _commits(self, repo, **_):
        common = {"id": self.repos[repo].sha, "authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return 200, [common | {"title": title} for title in reversed(self.repos[repo].titles)], {}

    def _info(self, repo, **_):
        stored = self.repos[repo]
        siblings = [{"rfilename": name} for name in stored.files]
        return 200, {"id": repo, "sha": stored.sha, "private": stored.private, "siblings": siblings}, {}

    def _entries(self, repo):
        entries = {}
        for name, content in self.repos[repo].files.items():
            entries[name] = {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
            while name := name.rpartition("/")[0]:
                entries[name] = {"type": "directory", "path": name, "oid": "0" * 40}
        return entries

    def _tree(self, repo, folder, query, **_):
        entries = self._entries(repo)
        if folder and entries.get(folder, {}).get("type") != "directory":
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        recursive = query.get("recursive", [""])[0].lower() == "true"
        inside = re.compile(re.escape(f"{folder}/" if folder else "") + (".+" if recursive else "[^/]+"))
        return 200, [entry for name, entry in entries.items() if inside.fullmatch(name)], {}

    def _paths_info(self, repo, body, **_):
        asked = parse_qs(body.decode()).get("paths", [])
        return 200, [entry for name, entry in self._entries(repo).items() if name in asked], {}

    def _resolve(self, repo, name, method, **_):
        if name not in self.repos[repo].files:
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        if method == "GET":
            self.downloaded.add(name)
        content = self.repos[repo].files[name]
        return 200, content, {"X-Repo-Commit": self.repos[repo].sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        target = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, content, headers = self.server.hub.answer(
                self.command, unquote(target.path), parse_qs(target.query), self.headers, body
            )
        except RefusalError as refusal:
            status, content = refusal.status, {"error": refusal.message}
            headers = {"X-Error-Code": refusal.code} if refusal.code else {}
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        elif span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            status, content = 206, content[int(span[1]) : int(span[2]) + 1 if span[2] else None]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def serving_on_loopback(handler, **attributes):
    """The URL of a threaded server whose handlers find `attributes` on `self.server`."""
    server_class = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})
    with server_class(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running_hub(kind=Hub):
    hub = kind()
    with serving_on_loopback(_Handler, hub=hub) as hub.url:
        yield hub
