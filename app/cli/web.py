"""Serving the web application on a socket."""

import socket

import uvicorn

from app.core.errors import QuantkilnError
from app.server import create_app
from app.services.context import Service


def listen(host: str, port: int) -> socket.socket:
    """Bound before anything slow starts, so that a port in use is refused at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}."
        raise QuantkilnError("port_unavailable", message, "Choose another with --port.") from None
    # asyncio sets this only on sockets that it made. Without it, each reply on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def web_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,  # The application writes its own.
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)
