"""Every route in the application's own table, so that a new one is covered the moment that it exists."""

import hashlib
import re

import pytest
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount

from app.core.states import Role
from app.dashboard.access import CSRF_FIELD, SESSION_COOKIE, csrf_token
from app.dashboard.rendering import ROOT
from app.services.keys import authenticate, create_key, revoke_key
from app.services.sessions import open_session
from tests.support.kiln import open_kiln

PUBLIC = {"/", "/healthz", "/readyz", "/metrics", "/openapi.json", f"{ROOT}/", f"{ROOT}/sign-in", f"{ROOT}/static"}
SIGNED = "/v1/triggers/{trigger_id}/fire"
CHANGES_NOTHING = re.compile(r"/(plans?|sign-out)$")
SETS_UP_WEBHOOKS = re.compile(r"/(triggers|(webhook-)?endpoints)(?!.*/redeliver$)")


@pytest.fixture(scope="module")
def kiln(tmp_path_factory):
    with open_kiln(tmp_path_factory.mktemp("routes"), max_upload_bytes=2**20) as kiln:
        yield kiln


def route_table(routes, prefix=""):
    for route in iter_route_contexts(routes):
        if not isinstance(route.original_route, Mount):
            yield from ((method, prefix + route.path, route) for method in route.methods - {"HEAD"})
        elif route.routes:
            yield from route_table(route.routes, prefix + route.path)
        else:
            yield "GET", prefix + route.path, route


def guarded(kiln):
    table = [(method, path) for method, path, _ in route_table(kiln.app.routes) if path not in {*PUBLIC, SIGNED}]
    assert {("POST", "/v1/jobs"), ("GET", f"{ROOT}/jobs")} <= set(table)
    return table


def role_needed(method, path):
    if method == "GET" or CHANGES_NOTHING.search(path):
        return Role.READ
    return Role.ADMIN if SETS_UP_WEBHOOKS.search(path) else Role.WRITE


class Caller:
    """Holds a key both ways: as a header for the API, and as a session for the dashboard."""

    def __init__(self, kiln, role):
        self.client, self.csrf = kiln.client_as(None), ""
        if role:
            with kiln.service.db.write() as session:
                self.key, secret = create_key(session, Role(role))
                token = open_session(session, self.key)
            self.client.headers["Authorization"] = f"Bearer {secret}"
            self.client.cookies.set(SESSION_COOKIE, token)
            self.csrf = csrf_token(token)

    def call(self, method, path, body=None):
        url = re.sub(r"\{.*?\}", "unknown", path)
        content = None if method == "GET" else body or f"{CSRF_FIELD}={self.csrf}"
        query = {"name": "data.txt"}
        headers = {"Quantkiln-Csrf": self.csrf}
        return self.client.request(method, url, params=query, content=content, headers=headers, follow_redirects=False)


def is_turned_away(path, reply):
    if path.startswith(ROOT):
        return reply.status_code == 303 and reply.headers["Location"].startswith(f"{ROOT}/sign-in")
    return (reply.status_code, reply.headers.get("WWW-Authenticate")) == (401, "Bearer")


@pytest.mark.parametrize("credential", ["none", "unknown", "revoked", "stored hash"])
def test_no_route_answers_without_a_good_key(kiln, credential):
    caller = Caller(kiln, "admin" if credential == "revoked" else None)
    with kiln.service.db.write() as session:
        digest = authenticate(session, kiln.keys["write"]).digest
        if credential == "revoked":
            revoke_key(session, caller.key.id)
    if forged := {"unknown": f"qk_{'0' * 64}", "stored hash": digest}.get(credential):
        caller.client.headers["Authorization"] = f"Bearer {forged}"
        caller.client.cookies.set(SESSION_COOKIE, forged)
    assert [route for route in guarded(kiln) if not is_turned_away(route[1], caller.call(*route))] == []


@pytest.mark.parametrize("role", Role)
def test_each_route_refuses_exactly_the_keys_that_are_too_weak(kiln, role):
    replies = {route: Caller(kiln, role).call(*route) for route in guarded(kiln)}
    refused = {route for route, reply in replies.items() if reply.status_code in (401, 403)}
    assert refused == {route for route in replies if not role.includes(role_needed(*route))}
    assert all(f"needs the {role_needed(*route)} role" in replies[route].text for route in refused)


def test_a_session_opens_nothing_in_the_api(kiln):
    caller = Caller(kiln, "admin")
    del caller.client.headers["Authorization"]
    assert {caller.call(*route).status_code for route in guarded(kiln) if route[1].startswith("/v1")} == {401}


@pytest.mark.parametrize("kind", ["huggingface", "github", "generic"])
def test_no_key_stands_in_for_a_triggers_signature(kiln, kind):
    created = kiln.client.post("/v1/triggers", json={"kind": kind, "spec": {"model": "owner/model"}})
    url = SIGNED.format(trigger_id=created.json()["id"])
    assert [kiln.client_as(role).post(url, json={}).status_code for role in (None, "admin")] == [401, 401]


def test_public_routes_tell_nothing_of_jobs(kiln):
    job = kiln.finished_job(metadata={"team": "skunkworks"})
    assert {path for _, path, _ in route_table(kiln.app.routes)} >= PUBLIC
    shown = "".join(kiln.client_as(None).get(path).text for path in PUBLIC)
    assert [
        word for word in (job["id"], str(kiln.model), "skunkworks", job["stages"][0]["worker"]) if word in shown
    ] == []


def test_no_body_is_read_before_the_key_is_checked(kiln):
    def unread():
        pytest.fail("A stranger's body was read.")
        yield b""

    stranger = Caller(kiln, None)
    assert all(is_turned_away(path, stranger.call(method, path, unread())) for method, path in guarded(kiln))
    # FastAPI reads a body that is declared as a parameter whole, with no limit, before any dependency runs.
    assert [path for _, path, route in route_table(kiln.app.routes) if getattr(route, "body_field", None)] == []


def test_every_body_that_is_read_has_a_limit(kiln):
    caller, limited = Caller(kiln, "admin"), set()
    for method, path in [*guarded(kiln), ("POST", f"{ROOT}/sign-in")]:
        read = []

        def body(read=read):  # With no declared length.
            read.append(True)
            yield b" " * 2 * 2**20

        reply = caller.call(method, path, body())
        assert (reply.status_code == 413) == bool(read), (method, path, reply.status_code)
        limited |= {path} if read else set()
    assert {"/v1/jobs", "/v1/plans", "/v1/datasets", "/v1/triggers", f"{ROOT}/datasets"} <= limited


@pytest.mark.parametrize("path", ["/v1/plans", "/v1/jobs", "/v1/triggers", "/v1/webhook-endpoints"])
@pytest.mark.parametrize("depth", [40, 50_000])
def test_deep_nesting_is_refused(kiln, path, depth):
    spec = f'{{"model": "{kiln.model}", "metadata": {{"deep": {"[" * depth}{"]" * depth}}}}}'
    body = spec if path in ("/v1/plans", "/v1/jobs") else f'{{"kind": "generic", "spec": {spec}}}'
    assert kiln.client.post(path, content=body).status_code == 422


@pytest.mark.parametrize("role", [None, "admin"])
def test_every_route_counts_against_the_rate_limit(tmp_path, role):
    with open_kiln(tmp_path, reads_per_minute=1, writes_per_minute=1) as kiln:
        kiln.service.rates._clock = lambda: 0
        caller = Caller(kiln, role)
        for route in (("GET", "/v1/jobs"), ("POST", "/v1/plans")):
            assert caller.call(*route).status_code != 429
        assert [route for route in guarded(kiln) if caller.call(*route).status_code != 429] == []


def test_a_key_is_stored_only_as_a_hash(kiln):
    stored = b"".join(path.read_bytes() for path in kiln.settings.home.glob("quantkiln.db*"))
    assert hashlib.sha256(kiln.keys["admin"].encode()).hexdigest().encode() in stored
    assert [key for key in kiln.keys.values() if key[3:-4].encode() in stored] == []
