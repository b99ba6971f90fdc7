"""Webhook endpoints, and the log of what was sent to them."""

from typing import Any

from fastapi import APIRouter, Request, Response

from app.core.errors import QuantkilnError
from app.core.webhooks import DeliveryStatus, EventType
from app.dashboard.access import Admin, Fields, Form, Reader, ServiceDep, Writer, parse_form
from app.dashboard.rendering import redirect, render
from app.services.context import Service
from app.services.webhooks import deliveries, endpoints
from app.services.webhooks.fields import EndpointChanges, NewEndpoint

router = APIRouter()

_HOW_TO_CHECK = "Give it to the receiver's Standard Webhooks library, which checks each delivery's signature with it."


@router.get("/deliveries")
def list_deliveries(
    _: Reader, request: Request, service: ServiceDep, status: DeliveryStatus | None = None, after: str | None = None
) -> Response:
    return _list(request, service, status, after)


@router.post("/endpoints")
def create_endpoint(_: Admin, request: Request, service: ServiceDep, form: Form) -> Response:
    try:
        created = endpoints.create_endpoint(service, parse_form(NewEndpoint, form, events=form.getlist("events")))
    except QuantkilnError as error:
        return _list(request, service, None, None, status=422, form=form, problems=error.problems)
    values = {"name": "endpoint", "made": created, "how": _HOW_TO_CHECK, "onward": "/deliveries"}
    return render(request, "secret.html", status=201, **values)


@router.post("/endpoints/{endpoint_id}/switch")
def switch_endpoint(_: Admin, _form: Form, service: ServiceDep, endpoint_id: str, enabled: bool) -> Response:
    endpoints.update_endpoint(service, endpoint_id, EndpointChanges(enabled=enabled))
    return redirect("/deliveries")


@router.post("/endpoints/{endpoint_id}/delete")
def delete_endpoint(_: Admin, _form: Form, service: ServiceDep, endpoint_id: str) -> Response:
    with service.db.write() as session:
        endpoints.delete_endpoint(session, endpoint_id)
    return redirect("/deliveries")


@router.post("/endpoints/{endpoint_id}/deliveries/{delivery_id}/redeliver")
def redeliver(_: Writer, _form: Form, service: ServiceDep, endpoint_id: str, delivery_id: str) -> Response:
    with service.db.write() as session:
        deliveries.redeliver(session, endpoint_id, delivery_id)
    return redirect("/deliveries")


def _list(
    request: Request, service: Service, chosen: DeliveryStatus | None, after: str | None, **refusal: Any
) -> Response:
    with service.db.read() as session:
        page = deliveries.list_deliveries(session, status=chosen, after=after)
        listed = endpoints.list_endpoints(session, limit=100)
    form = Fields([("events", event.value) for event in (EventType.JOB_SUCCEEDED, EventType.JOB_FAILED)])
    values = {"form": form, "problems": [], "events": list(EventType), "statuses": list(DeliveryStatus), **refusal}
    return render(request, "deliveries.html", page=page, after=after, chosen=chosen, endpoints=listed, **values)
