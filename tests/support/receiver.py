"""A receiver of webhooks on loopback, which answers as it is told to."""

import json
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.support.hub_server import serving_on_loopback

LOOPBACK = "127.0.0.1/32"
"""For QUANTKILN_WEBHOOK_ALLOWED_NETWORKS."""


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    body: bytes

    @property
    def message(self):
        return json.loads(self.body)


@dataclass
class Receiver:
    url: str = ""
    requests: list[Received] = field(default_factory=list)
    # Each is `(status, headers, body)`, or a function of the handler that answers by itself. Once empty: 204.
    replies: deque = field(default_factory=deque)

    def types(self, job_id=None):
        return [r.message["type"] for r in self.requests if job_id in (None, r.message["data"]["id"])]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, length = self.server.receiver, int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) < length:  # The sender was killed.
            return
        receiver.requests.append(Received(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        reply = receiver.replies.popleft() if receiver.replies else (204, {}, b"")
        if callable(reply) and (reply := reply(self)) is None:
            return
        status, headers, content = reply
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def running_receiver():
    receiver = Receiver()
    with serving_on_loopback(Handler, receiver=receiver) as receiver.url:
        yield receiver
