"""Setting up the endpoints that webhooks go to."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from app import outbound
from app.core.errors import QuantkilnError
from app.core.webhooks import new_secret
from app.db.base import new_id
from app.db.webhooks import Endpoint
from app.services.context import Service
from app.services.errors import NotFoundError
from app.services.paging import Page, newest_first, page_of
from app.services.webhooks import views
from app.services.webhooks.fields import EndpointChanges, NewEndpoint


def create_endpoint(service: Service, fields: NewEndpoint) -> views.CreatedEndpoint:
    _check_target(service, fields.url)
    endpoint = Endpoint(id=new_id("whe"), disabled_reason=None, **fields.model_dump(mode="json"))
    endpoint.secret = fields.secret or new_secret()
    with service.db.write() as session:
        session.add(endpoint)
    created = views.CreatedEndpoint.model_validate(endpoint)
    return created.model_copy(update={"secret": None}) if fields.secret else created


def update_endpoint(service: Service, endpoint_id: str, changes: EndpointChanges) -> views.Endpoint:
    """Deliveries that are still pending go to the new URL, signed with the new secret."""
    if changes.url:
        _check_target(service, changes.url)
    with service.db.write() as session:
        endpoint = find_endpoint(session, endpoint_id, lock=True)
        for name, value in changes.model_dump(mode="json", exclude_none=True).items():
            setattr(endpoint, name, value)
        if endpoint.enabled:
            endpoint.disabled_reason = None
    return views.Endpoint.model_validate(endpoint)


def delete_endpoint(session: Session, endpoint_id: str) -> None:
    """Its deliveries go with it, sent or not."""
    session.delete(find_endpoint(session, endpoint_id, lock=True))


def find_endpoint(session: Session, endpoint_id: str, *, lock: bool = False) -> Endpoint:
    endpoint = session.get(Endpoint, endpoint_id, with_for_update={"key_share": True} if lock else None)
    if endpoint is None:
        raise NotFoundError("webhook_endpoint", endpoint_id)
    return endpoint


def show_endpoint(session: Session, endpoint_id: str) -> views.Endpoint:
    return views.Endpoint.model_validate(find_endpoint(session, endpoint_id))


def list_endpoints(session: Session, *, after: str | None = None, limit: int = 20) -> Page[views.Endpoint]:
    return page_of(session, newest_first(select(Endpoint), Endpoint.id, after), limit, views.Endpoint.model_validate)


def _check_target(service: Service, text: str) -> None:
    """An early word only: every attempt checks again. So a name that does not resolve yet is let through."""
    url = outbound.parse_url(text)
    try:
        outbound.checked_addresses(url, service.settings.webhook_allowed_networks)
    except QuantkilnError as error:
        if error.problem.code == outbound.NOT_ALLOWED:
            raise
