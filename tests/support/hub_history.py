"""A stand-in Hub whose models have a history, as `model_info` and `resolve` show it."""

import hashlib
import re

from tests.support.hub_server import Hub, RefusalError

REPO = "acme/model"


class HubWithHistory(Hub):
    def __init__(self):
        super().__init__()
        self.commits, self.refs = {}, {}
        self.status = None  # Set it to have every request refused.
        self.lists_ids = self.sends_etags = True

    def commit(self, changes, ref="main"):
        """`changes` maps a name to its bytes, or to None to remove it. Returns the sha."""
        files = self.commits.get(self.refs.get("main"), {}) | changes
        sha = hashlib.sha1(repr((self.url, len(self.commits), changes)).encode()).hexdigest()
        self.commits[sha] = {name: content for name, content in files.items() if content is not None}
        self.refs[ref] = sha
        return sha

    def answer(self, method, path, query, headers, body):
        if self.status:
            return self.status, {"error": "Not now"}, {"Retry-After": "0"}
        if found := re.fullmatch(f"/api/models/{REPO}(?:/revision/(.+))?", path):
            sha = self._sha(found[1] or "main")
            siblings = [self._sibling(*file) for file in self.commits[sha].items()]
            return 200, {"id": REPO, "sha": sha, "siblings": siblings}, {}
        if found := re.fullmatch(rf"/{REPO}/resolve/(\w+)/(.+)", path):
            content = self.commits[found[1]][found[2]]
            digest = hashlib.new("sha256" if found[2].endswith(".safetensors") else "sha1", content).hexdigest()
            return 200, content, {"X-Repo-Commit": found[1]} | ({"ETag": f'"{digest}"'} if self.sends_etags else {})
        raise RefusalError(404, "Repository not found", "RepoNotFound")

    def _sha(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise RefusalError(404, "Invalid rev id", "RevisionNotFound")
        return sha

    def _sibling(self, name, content):
        entry = {"rfilename": name, "size": len(content)}
        if self.lists_ids:
            entry["blobId"] = hashlib.sha1(content).hexdigest()
            if name.endswith(".safetensors"):
                entry["lfs"] = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
        return entry
