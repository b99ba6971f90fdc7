"""Where a webhook may go. The resolver is a stub, and nothing is called but this file's own loopback servers."""

import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import ThreadingHTTPServer
from ipaddress import ip_address, ip_network

import pytest

from app import outbound
from app.core.errors import QuantkilnError
from app.settings import Settings
from tests.support.receiver import LOOPBACK, Handler, Receiver, running_receiver
from tests.webhooks.calls import Endpoint, send_due, with_settings

OWN = [ip_network(LOOPBACK)]


def named(url, name):
    return url.replace("127.0.0.1", name)


def post(url, seconds=60):
    return outbound.post(url, {}, b"{}", OWN, seconds)


def test_which_addresses_are_public():
    """Arithmetic alone: no socket is opened."""
    private = """
        127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 198.18.0.1 224.0.0.1
        240.0.0.1 255.255.255.255 :: ::1 fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::10.0.0.1
        64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1
    """
    public = "11.0.0.1 172.32.0.1 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1"
    allowed = [text for text in f"{private} {public}".split() if outbound.is_allowed(ip_address(text), [])]
    assert allowed == public.split()


def test_the_operator_allows_networks_and_no_more(monkeypatch):
    assert Settings().webhook_allowed_networks == []
    monkeypatch.setenv("QUANTKILN_WEBHOOK_ALLOWED_NETWORKS", "10.1.0.0/16, ::1")
    networks = Settings().webhook_allowed_networks
    verdicts = [
        outbound.is_allowed(ip_address(text), networks) for text in ("10.1.2.3", "::1", "10.2.0.1", "127.0.0.1")
    ]
    assert verdicts == [True, True, False, False]


@pytest.mark.slow
def test_loopback_is_refused_by_default(tmp_path, dns, receiver):
    from tests.support.kiln import open_kiln

    dns["inside.test"] = ["127.0.0.1"]
    with open_kiln(tmp_path) as kiln:
        later = Endpoint(kiln, named(receiver.url, "later.test"))
        for url in (receiver.url, named(receiver.url, "inside.test")):
            assert kiln.client.post("/v1/webhook-endpoints", json={"url": url}).json()["code"] == "target_not_allowed"
            assert kiln.client.patch(later.path, json={"url": url}).json()["code"] == "target_not_allowed"

        dns["later.test"] = ["127.0.0.1"]  # It comes to point inside after it was accepted.
        kiln.submit()
        send_due(kiln.service)
        assert later.deliveries()[0]["attempts"][0]["error"]["code"] == "target_not_allowed"
    assert receiver.requests == []


def test_what_is_no_http_url_is_refused(kiln):
    urls = ["hooks.test", "ftp://a.test", "http://", "http://a.test:0", "http://a.test:99999", "http://[", "http://a\0"]
    for url in [*urls, "https://user:password@a.test", "http://xn--"]:
        reply = kiln.client.post("/v1/webhook-endpoints", json={"url": url})
        assert (reply.status_code, reply.json()["code"]) == (422, "invalid_url"), url


@pytest.mark.slow
def test_the_address_that_was_checked_is_the_one_that_is_called(dns, receiver, monkeypatch):
    answers = [["127.0.0.1"]]
    dns["once.test"] = answers.pop
    with running_receiver() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert post(named(receiver.url, "once.test")).status == 204
    assert receiver.requests[0].headers["host"] == named(receiver.url, "once.test").removeprefix("http://")
    assert proxy.requests == []


def test_of_a_names_addresses_only_those_allowed_are_kept(dns):
    dns["both.test"] = ["127.0.0.2", "127.0.0.1"]
    assert outbound.checked_addresses(outbound.parse_url("http://both.test"), OWN) == [ip_address("127.0.0.1")]


@pytest.mark.slow
def test_a_redirect_is_not_followed(kiln, receiver):
    with running_receiver() as other:
        receiver.replies.append((307, {"Location": other.url}, b""))
        endpoint = Endpoint(kiln, receiver.url)
        kiln.submit()
        send_due(kiln.service)
    [delivery] = endpoint.deliveries(status="pending")
    assert (delivery["attempts"][0]["error"]["code"], other.requests) == ("redirected", [])


@pytest.mark.parametrize(
    ("start", "piece", "outcome"),
    [(b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a", "timeout"), (b"", b"", "connection_failed")],
    ids=["drips its headers", "hangs up"],
)
@pytest.mark.slow
def test_a_receiver_that_never_finishes_is_given_up_on(kiln, receiver, start, piece, outcome):
    done = threading.Event()

    def misbehave(handler):
        handler.wfile.write(start)
        with suppress(OSError):
            while piece and not done.wait(0.02):
                handler.wfile.write(piece)

    receiver.replies.append(misbehave)
    endpoint = Endpoint(kiln, receiver.url)
    kiln.submit()
    send_due(with_settings(kiln, webhook_timeout_seconds=0.5 if piece else 60))
    done.set()
    assert endpoint.deliveries(status="pending")[0]["attempts"][0]["error"]["code"] == outcome


@pytest.mark.slow
def test_only_the_start_of_a_reply_is_kept(receiver):
    receiver.replies.append((200, {"Content-Length": 2**40}, b"\xff" + b"a" * 10_000))
    assert post(receiver.url).text == "\ufffd" + "a" * (outbound.MAX_REPLY_BYTES - 1)


@pytest.mark.slow
def test_a_certificate_is_checked_against_the_name(tmp_path, dns, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=hooks.test -addext subjectAltName=DNS:hooks.test"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    dns["hooks.test"] = dns["other.test"] = ["127.0.0.1"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket, server.receiver = context.wrap_socket(server.socket, server_side=True), Receiver()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(QuantkilnError, match="CERTIFICATE_VERIFY_FAILED"):
                post(f"https://hooks.test:{server.server_port}")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert post(f"https://hooks.test:{server.server_port}").status == 204
            with pytest.raises(QuantkilnError, match="Hostname mismatch"):
                post(f"https://other.test:{server.server_port}")
        finally:
            server.shutdown()
