"""Requests to addresses that users chose. They reach public networks only, unless the operator allows more."""

import asyncio
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

import httpx

from app.core.errors import QuantkilnError

Address = IPv4Address | IPv6Address
Networks = Sequence[IPv4Network | IPv6Network]

MAX_REPLY_BYTES = 2048
NOT_ALLOWED = "target_not_allowed"

_CONNECT_SECONDS = 5  # Each address gets this long, so that a dead one leaves time for the next.
_HOST = re.compile(rb"[\w.:-]+")
_NAT64 = IPv6Network("64:ff9b::/96")


@dataclass(frozen=True)
class Reply:
    status: int
    retry_after: str
    text: str


def parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        has_host = url.host and _HOST.fullmatch(url.raw_host)  # httpx escapes what no host may hold.
        usable = has_host and url.scheme in ("http", "https") and (url.port is None or 0 < url.port < 2**16)
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise QuantkilnError("invalid_url", "`url` is not an HTTP URL.", "Write it as https://HOST/PATH.", "url")
    if url.userinfo:
        hint = "Remove it, and have the receiver check the signature."
        raise QuantkilnError("invalid_url", "`url` holds a password, which every key could read.", hint, "url")
    return url


def resolve(host: str) -> list[Address]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


def is_allowed(address: Address, allowed: Networks) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    return (address.is_global and not special) or any(address in network for network in allowed)


def checked_addresses(url: httpx.URL, allowed: Networks) -> list[Address]:
    """The addresses of the URL's host that may be called. There is at least one."""
    try:
        addresses = resolve(url.raw_host.decode())
    except (OSError, ValueError) as error:
        raise QuantkilnError("host_not_found", f"{url.host} does not resolve: {error}", "Check the URL.") from None
    if usable := [address for address in addresses if is_allowed(address, allowed)]:
        return usable
    hint = "Use a public address, or have the operator add its network to QUANTKILN_WEBHOOK_ALLOWED_NETWORKS."
    raise QuantkilnError(NOT_ALLOWED, f"{url.host} is a private, loopback or reserved address.", hint, "url")


def post(text: str, headers: Mapping[str, str], body: bytes, allowed: Networks, seconds: float) -> Reply:
    """The name is resolved once, so the address that was checked is the one that is called."""
    url = parse_url(text)
    addresses = checked_addresses(url, allowed)
    try:
        # httpx times each read, which a reply that drips would never exceed. Only a task can be given a deadline.
        return asyncio.run(_post_to_any(url, addresses, headers, body, seconds))
    except (TimeoutError, httpx.TimeoutException):
        hint = "Have the receiver answer first and do its work afterwards."
        raise QuantkilnError("timeout", f"{url.host} did not answer in time.", hint) from None
    except (httpx.HTTPError, OSError) as error:
        message = f"The request to {url.host} failed: {str(error) or type(error).__name__:.300}"
        raise QuantkilnError("connection_failed", message, "Check the receiver and its certificate.") from None


async def _post_to_any(
    url: httpx.URL, addresses: list[Address], headers: Mapping[str, str], body: bytes, seconds: float
) -> Reply:
    deadline = asyncio.get_running_loop().time() + seconds
    headers = {**headers, "Host": url.netloc.decode()}
    extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": _CONNECT_SECONDS}}
    # A bare transport follows no redirect, uses no proxy and logs no URL. Plain HTTP need not load certificates.
    async with httpx.AsyncHTTPTransport(verify=url.scheme == "https") as transport:
        while True:
            target = url.copy_with(host=str(addresses.pop(0)))
            request = httpx.Request("POST", target, headers=headers, content=body, extensions=extensions)
            try:
                async with asyncio.timeout_at(deadline):
                    response = await transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not addresses:
                    raise
            else:
                text = await _start_of(response, deadline)
                return Reply(response.status_code, response.headers.get("Retry-After", ""), text)


async def _start_of(response: httpx.Response, deadline: float) -> str:
    data = b""
    try:
        async with asyncio.timeout_at(deadline):
            async for piece in response.aiter_raw():
                data += piece
                if len(data) >= MAX_REPLY_BYTES:
                    break
    except (TimeoutError, httpx.HTTPError):
        pass  # The status has come, and it alone decides.
    return data[:MAX_REPLY_BYTES].decode(errors="replace")
