"""A TCP relay on loopback that can break or damage what passes through it."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_THRESHOLD = 100_000  # Only large transfers are touched.


@dataclass
class Link:
    url: str = ""
    cut_uploads: float = 0  # How many more to break off.
    cut_downloads: float = 0
    damage_downloads: float = 0

    def take(self, fault):
        left = getattr(self, fault)
        setattr(self, fault, max(left - 1, 0))
        return left > 0


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.moved = {"uploads": 0, "downloads": 0}
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            back = threading.Thread(target=self._pump, args=(target, self.request, "downloads"), daemon=True)
            back.start()
            self._pump(self.request, target, "uploads")
            back.join()

    def _pump(self, source, sink, direction):
        link = self.server.link
        with suppress(OSError):
            while data := source.recv(16_384):
                before = self.moved[direction]
                self.moved = dict.fromkeys(self.moved, 0) | {direction: before + len(data)}
                if before < _THRESHOLD <= before + len(data):
                    if link.take(f"cut_{direction}"):
                        break
                    if direction == "downloads" and link.take("damage_downloads"):
                        data = data[:-1] + bytes([data[-1] ^ 1])
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def faulty_link(url):
    """To one of the test's own servers."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as server:
        server.daemon_threads = True
        server.target_port = int(url.rpartition(":")[2])
        server.link = Link(f"http://127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.link
        finally:
            server.shutdown()
