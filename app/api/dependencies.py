"""What routes ask for: the service, a key with a role, and paging."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from app.api.errors import HttpError
from app.api.rates import limit_key, limit_stranger
from app.core.states import Role
from app.db.models import ApiKey
from app.services.context import Service
from app.services.keys import authenticate

_BEARER = HTTPBearer(auto_error=False, scheme_name="key", description="From `quantkiln keys create`.")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
Limit = Annotated[int, Query(ge=1, le=100, description="The most items to return.")]
After = Annotated[str | None, Query(max_length=64, description="The id of the last item of the page before.")]
Cursor = Annotated[int, Query(ge=0, lt=2**53)]


def _caller(
    request: Request, service: ServiceDep, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> ApiKey:
    if bearer:
        with service.db.read() as session:
            if key := authenticate(session, bearer.credentials):
                limit_key(request, key.id)
                return key
    limit_stranger(request)
    message = "The key is unknown or revoked." if bearer else "The request has no key."
    hint = "Send `Authorization: Bearer KEY`, with a key from `quantkiln keys create`."
    raise HttpError(401, "unauthorized", message, hint, {"WWW-Authenticate": "Bearer"})


def require(role: Role) -> Callable[..., object]:
    async def check(key: Annotated[ApiKey, Depends(_caller)]) -> ApiKey:
        if not key.role.includes(role):
            message = f"This needs the {role} role, and the key has {key.role}."
            raise HttpError(403, "forbidden", message, f"Use a key from `quantkiln keys create --role {role}`.")
        return key

    return check


# Put one of these before any parameter that reads the body, so that a stranger's body is never read.
Reader = Annotated[ApiKey, Depends(require(Role.READ))]
Writer = Annotated[ApiKey, Depends(require(Role.WRITE))]
Admin = Annotated[ApiKey, Depends(require(Role.ADMIN))]
