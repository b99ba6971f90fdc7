"""Whom a request counts against."""

from fastapi import Request


def limit_key(request: Request, key_id: str) -> None:
    request.state.key_id = key_id  # The access log reads this.
    _admit(request, key_id)


def limit_stranger(request: Request) -> None:
    """For a request whose key is missing or wrong. Good keys from the same address are not held up."""
    _admit(request, _address(request))


async def limit_address(request: Request) -> None:
    """For a route that takes no key. It has buckets of its own, so that strangers elsewhere cannot shut it."""
    _admit(request, f"{_address(request)} {request.scope['route'].name}")


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


def _admit(request: Request, caller: str) -> None:
    request.app.state.service.rates.admit(caller, request.method)
