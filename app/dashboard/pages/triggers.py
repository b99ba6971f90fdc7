"""Triggers, and what came of each event."""

from typing import Any

from fastapi import APIRouter, Request, Response

from app.core.errors import QuantkilnError
from app.core.webhooks import FiringStatus, TriggerKind
from app.dashboard.access import Admin, Fields, Form, Reader, ServiceDep, parse_form
from app.dashboard.rendering import redirect, render
from app.services.context import Service
from app.services.webhooks import firings, triggers
from app.services.webhooks.fields import NewTrigger, TriggerChanges
from app.services.webhooks.signatures import HOW_TO_SIGN

router = APIRouter(prefix="/triggers")


@router.get("")
def list_triggers(_: Reader, request: Request, service: ServiceDep, after: str | None = None) -> Response:
    return _list(request, service, after)


@router.post("")
def create_trigger(_: Admin, request: Request, service: ServiceDep, form: Form) -> Response:
    try:
        created = triggers.create_trigger(service, parse_form(NewTrigger, form))
    except QuantkilnError as error:
        return _list(request, service, None, status=422, form=form, problems=error.problems)
    values = {"name": "trigger", "made": created, "how": HOW_TO_SIGN[created.kind], "onward": f"/triggers/{created.id}"}
    return render(request, "secret.html", status=201, **values)


@router.get("/{trigger_id}")
def show_trigger(
    _: Reader,
    request: Request,
    service: ServiceDep,
    trigger_id: str,
    status: FiringStatus | None = None,
    after: str | None = None,
) -> Response:
    with service.db.read() as session:
        trigger = triggers.show_trigger(session, trigger_id)
        page = firings.list_firings(session, trigger_id, status=status, after=after)
    values: dict[str, Any] = {"chosen": status, "statuses": list(FiringStatus), "how": HOW_TO_SIGN[trigger.kind]}
    return render(request, "trigger.html", trigger=trigger, page=page, after=after, **values)


@router.post("/{trigger_id}/switch")
def switch_trigger(_: Admin, _form: Form, service: ServiceDep, trigger_id: str, enabled: bool) -> Response:
    triggers.update_trigger(service, trigger_id, TriggerChanges(enabled=enabled))
    return redirect(f"/triggers/{trigger_id}")


@router.post("/{trigger_id}/delete")
def delete_trigger(_: Admin, _form: Form, service: ServiceDep, trigger_id: str) -> Response:
    with service.db.write() as session:
        triggers.delete_trigger(session, trigger_id)
    return redirect("/triggers")


def _list(request: Request, service: Service, after: str | None, **refusal: Any) -> Response:
    with service.db.read() as session:
        page = triggers.list_triggers(session, after=after)
        latest = {trigger.id: firings.list_firings(session, trigger.id, limit=1).data for trigger in page.data}
    values = {"form": Fields(), "problems": [], "kinds": list(TriggerKind), **refusal}
    return render(request, "triggers.html", page=page, after=after, latest=latest, **values)
