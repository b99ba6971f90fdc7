"""What pages ask for: the service, a signed-in key with a role, and a form that came from one of our pages."""

import hmac
from collections.abc import AsyncIterator, Callable
from typing import Annotated, TypeVar
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.datastructures import ImmutableMultiDict

from app.core.errors import QuantkilnError
from app.core.spec.files import MAX_SPEC_BYTES
from app.core.states import Role
from app.core.text import format_bytes
from app.db.models import ApiKey
from app.services.context import Service
from app.services.errors import TooLargeError
from app.services.sessions import key_of_session

SESSION_COOKIE = "quantkiln_session"
CSRF_FIELD = "csrf"

Fields = ImmutableMultiDict[str, str]


_Model = TypeVar("_Model", bound=BaseModel)


class SignedOutError(Exception):
    """The browser has no session, or one that has ended."""


class ForbiddenError(QuantkilnError):
    """The session is sound, but may not do this."""


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]


def limit_rate(request: Request, service: Service, key: ApiKey | None) -> None:
    """A session shares its key's limits. Without one, the address has them."""
    request.state.key_id = key and key.id  # The access log reads this.
    service.rates.admit(key.id if key else request.client.host if request.client else "", request.method)


def _signed_in(request: Request, service: ServiceDep) -> ApiKey:
    token = request.cookies.get(SESSION_COOKIE, "")
    with service.db.read() as session:
        key = key_of_session(session, token)
    limit_rate(request, service, key)
    if key is None:
        raise SignedOutError
    request.state.key, request.state.csrf = key, csrf_token(token)
    return key


def _require(role: Role) -> Callable[..., object]:
    async def check(key: Annotated[ApiKey, Depends(_signed_in)]) -> ApiKey:
        if not key.role.includes(role):
            message = f"This needs the {role} role, and you signed in with a {key.role} key."
            hint = f"Sign out, and in again with a key from `quantkiln keys create --role {role}`."
            raise ForbiddenError("forbidden", message, hint)
        return key

    return check


Reader = Annotated[ApiKey, Depends(_require(Role.READ))]
Writer = Annotated[ApiKey, Depends(_require(Role.WRITE))]
Admin = Annotated[ApiKey, Depends(_require(Role.ADMIN))]


def csrf_token(cookie: str) -> str:
    """Only a page that was sent to the cookie's holder can carry this, and it does not give the cookie away."""
    return hmac.new(cookie.encode(errors="replace"), b"csrf", "sha256").hexdigest()


def check_csrf(cookie: str | None, given: str | None) -> None:
    if not cookie or not hmac.compare_digest(csrf_token(cookie).encode(), (given or "").encode(errors="replace")):
        message = "The form is out of date, or did not come from this dashboard. Nothing was changed."
        raise ForbiddenError("csrf_failed", message, "Allow cookies, reload the page and send it again.")


async def body_up_to(request: Request, limit: int, hint: str) -> AsyncIterator[bytes]:
    received = 0
    async for piece in request.stream():
        received += len(piece)
        if received > limit:
            raise TooLargeError("body_too_large", f"That is more than {format_bytes(limit)}.", hint)
        yield piece


async def read_fields(request: Request) -> Fields:
    stream = body_up_to(request, MAX_SPEC_BYTES, "Long text belongs in a data set.")
    pieces = [piece async for piece in stream]
    return ImmutableMultiDict(parse_qsl(b"".join(pieces).decode(errors="replace"), keep_blank_values=True))


async def _own_form(request: Request, _: Reader) -> Fields:
    fields = await read_fields(request)
    check_csrf(request.cookies[SESSION_COOKIE], fields.get(CSRF_FIELD))
    return fields


Form = Annotated[Fields, Depends(_own_form)]
"""Every POST takes this, even with no fields of its own: it is the CSRF check."""


def parse_form(model: type[_Model], form: Fields, **values: object) -> _Model:
    """An empty control leaves its field at the default."""
    given = {name: value.strip() for name, value in form.items() if name != CSRF_FIELD and value.strip()}
    try:
        return model.model_validate(given | values)
    except ValidationError as error:
        first = error.errors()[0]
        raise QuantkilnError("invalid_value", f"`{first['loc'][0]}` is not valid.", f"{first['msg']}.") from None
