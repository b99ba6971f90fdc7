"""The delivery log, and sending again by hand."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.webhooks import DeliveryStatus
from app.db.engine import database_now
from app.db.webhooks import Delivery
from app.services.errors import ConflictError, NotFoundError
from app.services.paging import Page, newest_first, page_of
from app.services.webhooks import views
from app.services.webhooks.endpoints import find_endpoint


def list_deliveries(
    session: Session,
    endpoint_id: str | None = None,
    *,
    status: DeliveryStatus | None = None,
    after: str | None = None,
    limit: int = 20,
) -> Page[views.Delivery]:
    """Newest first, to one endpoint or to all."""
    query = select(Delivery)
    if endpoint_id is not None:
        query = query.where(Delivery.endpoint_id == find_endpoint(session, endpoint_id).id)
    if status:
        query = query.where(Delivery.status == status)
    return page_of(session, newest_first(query, Delivery.id, after), limit, views.Delivery.model_validate)


def show_delivery(session: Session, endpoint_id: str, delivery_id: str) -> views.Delivery:
    return views.Delivery.model_validate(_find(session, endpoint_id, delivery_id))


def redeliver(session: Session, endpoint_id: str, delivery_id: str) -> views.Delivery:
    """Send it now, whatever came of it before, and start its back-off anew."""
    delivery = _find(session, endpoint_id, delivery_id, lock=True)
    if not find_endpoint(session, endpoint_id).enabled:
        raise ConflictError("endpoint_disabled", f"{endpoint_id} is disabled.", "Enable it first.")
    delivery.status, delivery.failures, delivery.finished_at = DeliveryStatus.PENDING, 0, None
    delivery.next_attempt_at = database_now(session)
    delivery.claim += 1
    return views.Delivery.model_validate(delivery)


def _find(session: Session, endpoint_id: str, delivery_id: str, *, lock: bool = False) -> Delivery:
    delivery = session.get(Delivery, delivery_id, with_for_update=lock or None)
    if delivery is None or delivery.endpoint_id != endpoint_id:
        raise NotFoundError("delivery", delivery_id)
    return delivery
