"""Webhook endpoints, and the log of what was sent to them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from app.api.dependencies import Admin, After, Limit, Reader, ServiceDep, Writer
from app.api.errors import problem_responses
from app.api.json_bodies import json_body, json_body_docs
from app.core.webhooks import DeliveryStatus
from app.services.paging import Page
from app.services.webhooks import deliveries, endpoints
from app.services.webhooks.fields import EndpointChanges, NewEndpoint
from app.services.webhooks.views import CreatedEndpoint, Delivery, Endpoint

router = APIRouter(prefix="/webhook-endpoints", tags=["webhooks"])

_NOT_FOUND = problem_responses(404)


@router.post("", status_code=201, openapi_extra=json_body_docs(NewEndpoint), responses=problem_responses(413))
def create_webhook_endpoint(
    _: Admin, service: ServiceDep, fields: Annotated[NewEndpoint, Depends(json_body(NewEndpoint))], response: Response
) -> CreatedEndpoint:
    """A private or loopback address is refused, unless the operator has allowed its network."""
    endpoint = endpoints.create_endpoint(service, fields)
    response.headers.update({"Location": f"/v1/webhook-endpoints/{endpoint.id}", "Cache-Control": "no-store"})
    return endpoint


@router.get("")
def list_webhook_endpoints(_: Reader, service: ServiceDep, after: After = None, limit: Limit = 20) -> Page[Endpoint]:
    """Newest first."""
    with service.db.read() as session:
        return endpoints.list_endpoints(session, after=after, limit=limit)


@router.get("/{endpoint_id}", responses=_NOT_FOUND)
def get_webhook_endpoint(_: Reader, service: ServiceDep, endpoint_id: str) -> Endpoint:
    """The endpoint, without its secret."""
    with service.db.read() as session:
        return endpoints.show_endpoint(session, endpoint_id)


@router.patch("/{endpoint_id}", openapi_extra=json_body_docs(EndpointChanges), responses=problem_responses(404, 413))
def update_webhook_endpoint(
    _: Admin,
    service: ServiceDep,
    endpoint_id: str,
    changes: Annotated[EndpointChanges, Depends(json_body(EndpointChanges))],
) -> Endpoint:
    """Deliveries that are still pending go to the new URL, signed with the new secret."""
    return endpoints.update_endpoint(service, endpoint_id, changes)


@router.delete("/{endpoint_id}", status_code=204, responses=_NOT_FOUND)
def delete_webhook_endpoint(_: Admin, service: ServiceDep, endpoint_id: str) -> None:
    """Its deliveries go with it, sent or not."""
    with service.db.write() as session:
        endpoints.delete_endpoint(session, endpoint_id)


@router.get("/{endpoint_id}/deliveries", responses=_NOT_FOUND)
def list_deliveries(
    _: Reader,
    service: ServiceDep,
    endpoint_id: str,
    status: DeliveryStatus | None = None,
    after: After = None,
    limit: Limit = 20,
) -> Page[Delivery]:
    """Newest first, each with its attempts."""
    with service.db.read() as session:
        return deliveries.list_deliveries(session, endpoint_id, status=status, after=after, limit=limit)


@router.get("/{endpoint_id}/deliveries/{delivery_id}", responses=_NOT_FOUND)
def get_delivery(_: Reader, service: ServiceDep, endpoint_id: str, delivery_id: str) -> Delivery:
    """Its id is the `webhook-id` that the receiver saw."""
    with service.db.read() as session:
        return deliveries.show_delivery(session, endpoint_id, delivery_id)


@router.post(
    "/{endpoint_id}/deliveries/{delivery_id}/redeliver", status_code=202, responses=problem_responses(404, 409)
)
def redeliver(_: Writer, service: ServiceDep, endpoint_id: str, delivery_id: str) -> Delivery:
    """Send it now, with the same id and body, whatever came of it before."""
    with service.db.write() as session:
        return deliveries.redeliver(session, endpoint_id, delivery_id)
