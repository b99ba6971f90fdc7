"""Sessions, roles and the CSRF check, on every route."""

import re
from datetime import timedelta

import pytest
from sqlalchemy import select, update

from app.dashboard.access import SESSION_COOKIE
from app.dashboard.application import PAGES
from app.db.base import utcnow
from app.db.sessions import BrowserSession
from app.services.keys import revoke_key
from tests.support.dashboard import csrf_in, signed_in
from tests.support.kiln import open_kiln

ROUTES = [
    (method, "/dashboard" + re.sub(r"{.*?}", "x", route.path))
    for page in PAGES
    for route in page.router.routes
    for method in route.methods
    if route.path not in ("/", "/sign-in")
]
POSTS = [path for method, path in ROUTES if method == "POST"]
QUERY = {"name": "x.txt", "enabled": "true"}


def post(client, path, csrf):
    return client.post(path, params=QUERY, data={"csrf": csrf}, headers={"Quantkiln-Csrf": csrf})


def is_signed_in(client):
    return client.get("/dashboard/jobs", follow_redirects=False).status_code == 200


def test_every_route_needs_a_session(kiln):
    assert len(ROUTES) > 25
    for method, path in ROUTES:
        reply = kiln.client.request(method, path, follow_redirects=False)  # A bearer key is no session.
        assert (reply.status_code, reply.headers["Location"].partition("?")[0]) == (303, "/dashboard/sign-in"), path


def test_every_post_needs_its_own_sessions_token(kiln):
    client, other = signed_in(kiln), signed_in(kiln)
    for path in POSTS:
        for token in ("", other.csrf):
            reply = post(client, path, token)
            assert (reply.status_code, "out of date" in reply.text) == (403, True), path


def test_a_read_key_changes_nothing(kiln):
    client = signed_in(kiln, "read")
    for path in set(POSTS) - {"/dashboard/sign-out", "/dashboard/new/plan"}:
        reply = post(client, path, client.csrf)
        assert (reply.status_code, "with a read key" in reply.text) == (403, True), path
    assert post(client, "/dashboard/new/plan", client.csrf).status_code == 200
    assert "/cancel" not in client.get(f"/dashboard/jobs/{kiln.submit()}").text


def test_only_an_admin_sets_up_webhooks(kiln):
    client = signed_in(kiln, "write")
    paths = [path for path in POSTS if re.match("/dashboard/(triggers|endpoints)", path) and "redeliver" not in path]
    assert [post(client, path, client.csrf).status_code for path in paths] == [403] * 6


def test_the_cookie_is_guarded_and_holds_nothing_of_the_key(any_kiln):
    client, key = any_kiln.client_as(None), any_kiln.keys["admin"]
    form = {"key": f" {key}\n", "csrf": csrf_in(client.get("/"))}
    reply = client.post("/dashboard/sign-in", data=form, follow_redirects=False)
    cookie, token = reply.headers["Set-Cookie"], reply.cookies[SESSION_COOKIE]
    assert {"HttpOnly", "SameSite=lax", "Path=/dashboard"} <= set(cookie.split("; "))
    assert key[3:19] not in cookie
    assert token not in client.get("/dashboard/jobs").text
    assert client.get("/v1/jobs", headers={"Cookie": f"{SESSION_COOKIE}={token}"}).status_code == 401
    with any_kiln.service.db.read() as session:
        assert session.scalars(select(BrowserSession.digest)).one() != token
    over_tls = client.post("/dashboard/sign-in", data=form, headers={"Origin": "https://x"}, follow_redirects=False)
    assert "Secure" in over_tls.headers["Set-Cookie"]


def test_a_revoked_key_ends_its_sessions_and_no_others(kiln):
    clients = [signed_in(kiln, role) for role in ("write", "write", "read")]
    with kiln.service.db.write() as session:
        revoke_key(session, kiln.keys["write"])
    assert [is_signed_in(client) for client in clients] == [False, False, True]


def test_a_session_expires(kiln):
    client = signed_in(kiln)
    with kiln.service.db.write() as session:
        session.execute(update(BrowserSession).values(expires_at=utcnow() - timedelta(seconds=1)))
    assert not is_signed_in(client)


def test_a_copy_of_the_cookie_is_useless_after_signing_out(kiln):
    client = signed_in(kiln)
    token = client.cookies[SESSION_COOKIE]
    post(client, "/dashboard/sign-out", client.csrf)
    client.cookies.set(SESSION_COOKIE, token)
    assert not is_signed_in(client)


def test_signing_in_needs_a_good_key_and_our_form(kiln):
    client = kiln.client_as(None)
    assert client.post("/dashboard/sign-in", data={"key": kiln.keys["admin"]}).status_code == 403
    reply = client.post("/dashboard/sign-in", data={"key": "qk_wrong", "csrf": csrf_in(client.get("/"))})
    assert "unknown or revoked" in reply.text
    assert "qk_wrong" not in reply.text
    assert not is_signed_in(client)


@pytest.mark.parametrize(
    ("wanted", "location"),
    [("/jobs?q=a", "/jobs?q=a"), ("https://example.test/", "/jobs"), ("//example.test", "//example.test")],
)
def test_signing_in_leads_only_into_the_dashboard(kiln, wanted, location):
    client = kiln.client_as(None)
    form = {"key": kiln.keys["read"], "next": wanted, "csrf": csrf_in(client.get("/"))}
    reply = client.post("/dashboard/sign-in", data=form, follow_redirects=False)
    assert reply.headers["Location"] == f"/dashboard{location}"


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/jobs", 200, "No jobs yet"),
        ("/jobs?q=nothing", 200, "No job matches"),
        ("/workers", 200, "quantkiln worker --pool verify"),
        ("/jobs/job_0", 404, "There is no job job_0."),
        ("/jobs?status=odd", 422, "in the address is not valid"),
        ("/new?preset=../pyproject", 404, "There is no preset"),
        ("/nowhere", 404, "There is no such page."),
    ],
)
def test_empty_states_and_errors_are_guarded_pages(kiln, path, status, words):
    reply = signed_in(kiln).get(f"/dashboard{path}")
    assert (reply.status_code, words in reply.text) == (status, True)
    policy = reply.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_an_upload_past_the_limit_is_refused_and_leaves_nothing(tmp_path):
    with open_kiln(tmp_path, max_upload_bytes=1000) as kiln:
        client = signed_in(kiln)
        reply = client.post("/dashboard/datasets?name=a", content=b"a\n" * 501, headers={"Quantkiln-Csrf": client.csrf})
        assert reply.status_code == 413
        assert kiln.client.get("/v1/datasets").json()["data"] == []
        assert list(kiln.settings.home.glob("upload-*")) == []
