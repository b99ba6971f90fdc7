"""Triggers: builds from webhooks."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.api.bodies import MAX_BODY_BYTES, limited_body
from app.api.dependencies import Admin, After, Limit, Reader, ServiceDep
from app.api.errors import HttpError, problem_responses
from app.api.json_bodies import json_body, json_body_docs
from app.api.rates import limit_key, limit_stranger
from app.core.webhooks import FiringStatus, TriggerKind
from app.db import webhooks as models
from app.services.errors import NotFoundError
from app.services.paging import Page
from app.services.webhooks import firings, signatures, triggers
from app.services.webhooks.fields import NewTrigger, TriggerChanges
from app.services.webhooks.views import CreatedTrigger, Firing, Trigger

router = APIRouter(prefix="/triggers", tags=["triggers"])

MAX_GITHUB_BYTES = 25 * 2**20

_NOT_FOUND = problem_responses(404)
_EVENT: dict[str, Any] = {
    "requestBody": {
        "description": "The event as its sender writes it. A generic call may name a `revision` and a `ref`.",
        "content": {"application/json": {"schema": {"type": "object"}, "example": {"revision": "v1.2"}}},
    }
}


@router.post("", status_code=201, openapi_extra=json_body_docs(NewTrigger), responses=problem_responses(413))
def create_trigger(
    _: Admin, service: ServiceDep, fields: Annotated[NewTrigger, Depends(json_body(NewTrigger))], response: Response
) -> CreatedTrigger:
    """The spec is planned when an event comes, not now. To try it first, post it to `/v1/plans`."""
    trigger = triggers.create_trigger(service, fields)
    response.headers.update({"Location": f"/v1/triggers/{trigger.id}", "Cache-Control": "no-store"})
    return trigger


@router.get("")
def list_triggers(_: Reader, service: ServiceDep, after: After = None, limit: Limit = 20) -> Page[Trigger]:
    """Newest first."""
    with service.db.read() as session:
        return triggers.list_triggers(session, after=after, limit=limit)


@router.get("/{trigger_id}", responses=_NOT_FOUND)
def get_trigger(_: Reader, service: ServiceDep, trigger_id: str) -> Trigger:
    """The trigger, without its secret."""
    with service.db.read() as session:
        return triggers.show_trigger(session, trigger_id)


@router.patch("/{trigger_id}", openapi_extra=json_body_docs(TriggerChanges), responses=problem_responses(404, 413))
def update_trigger(
    _: Admin,
    service: ServiceDep,
    trigger_id: str,
    changes: Annotated[TriggerChanges, Depends(json_body(TriggerChanges))],
) -> Trigger:
    """A `spec` replaces the old one whole. Events that have already come keep the old one."""
    return triggers.update_trigger(service, trigger_id, changes)


@router.delete("/{trigger_id}", status_code=204, responses=_NOT_FOUND)
def delete_trigger(_: Admin, service: ServiceDep, trigger_id: str) -> None:
    """Its firings go with it. Its jobs stay."""
    with service.db.write() as session:
        triggers.delete_trigger(session, trigger_id)


def _called_trigger(request: Request, service: ServiceDep, trigger_id: str) -> models.Trigger:
    try:
        with service.db.read() as session:
            trigger = triggers.find_trigger(session, trigger_id)
    except NotFoundError:
        limit_stranger(request)
        raise
    if not signatures.may_be_authentic(trigger.kind, trigger.secret, request.headers):
        raise _bad_signature(request, trigger.kind)
    return trigger


@router.post("/{trigger_id}/fire", status_code=202, openapi_extra=_EVENT, responses=problem_responses(404, 413))
async def fire_trigger(
    request: Request, service: ServiceDep, trigger: Annotated[models.Trigger, Depends(_called_trigger)]
) -> Firing:
    """Record an event, and build afterwards. A redelivery gets the first delivery's firing.

    It takes no key, but proof of the trigger's secret: `X-Webhook-Secret` from Hugging Face, `X-Hub-Signature-256`
    from GitHub, and that or Standard Webhooks' headers on a generic call.
    """
    limit = MAX_GITHUB_BYTES if trigger.kind is TriggerKind.GITHUB else MAX_BODY_BYTES
    body = await limited_body(request, limit, "Check that the trigger's `kind` is that of the sender.")
    if not await run_in_threadpool(signatures.is_authentic, trigger.kind, trigger.secret, request.headers, body):
        raise _bad_signature(request, trigger.kind)
    limit_key(request, trigger.id)
    return await run_in_threadpool(firings.record_firing, service, trigger, request.headers, body)


@router.get("/{trigger_id}/firings", responses=_NOT_FOUND)
def list_firings(
    _: Reader,
    service: ServiceDep,
    trigger_id: str,
    status: FiringStatus | None = None,
    after: After = None,
    limit: Limit = 20,
) -> Page[Firing]:
    """Every event that came with the right secret, and what came of it. Newest first."""
    with service.db.read() as session:
        return firings.list_firings(session, trigger_id, status=status, after=after, limit=limit)


@router.get("/{trigger_id}/firings/{firing_id}", responses=_NOT_FOUND)
def get_firing(_: Reader, service: ServiceDep, trigger_id: str, firing_id: str) -> Firing:
    """Ask again while its status is `pending`."""
    with service.db.read() as session:
        return firings.show_firing(session, trigger_id, firing_id)


def _bad_signature(request: Request, kind: TriggerKind) -> HttpError:
    limit_stranger(request)
    message = "The call does not prove that it has the trigger's secret."
    return HttpError(401, "invalid_signature", message, signatures.HOW_TO_SIGN[kind], {"WWW-Authenticate": "Signature"})
