"""Setting up triggers."""

import re
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.errors import QuantkilnError
from app.core.paths import real_path
from app.core.webhooks import TriggerKind, new_secret
from app.db.base import new_id
from app.db.webhooks import Trigger
from app.services.context import Service
from app.services.errors import NotFoundError
from app.services.paging import Page, newest_first, page_of
from app.services.webhooks import views
from app.services.webhooks.fields import NewTrigger, TriggerChanges
from app.services.webhooks.payloads import is_branch_or_tag


def create_trigger(service: Service, fields: NewTrigger) -> views.CreatedTrigger:
    """The spec is not planned here: its model may be yet to be pushed."""
    trigger = Trigger(id=new_id("trg"), **fields.model_dump(mode="json") | {"kind": fields.kind})
    trigger.secret = fields.secret or new_secret()
    _check(service, trigger)
    with service.db.write() as session:
        session.add(trigger)
    created = views.CreatedTrigger.model_validate(trigger)
    return created.model_copy(update={"secret": None}) if fields.secret else created


def update_trigger(service: Service, trigger_id: str, changes: TriggerChanges) -> views.Trigger:
    with service.db.write() as session:
        trigger = find_trigger(session, trigger_id, lock=True)
        for name, value in changes.model_dump(mode="json", include=changes.model_fields_set).items():
            setattr(trigger, name, value)
        if changes.model_fields_set & {"spec", "ref", "revision_from_ref"}:
            _check(service, trigger)
    return views.Trigger.model_validate(trigger)


def delete_trigger(session: Session, trigger_id: str) -> None:
    """Its firings go with it. Its jobs stay."""
    session.delete(find_trigger(session, trigger_id, lock=True))


def find_trigger(session: Session, trigger_id: str, *, lock: bool = False) -> Trigger:
    trigger = session.get(Trigger, trigger_id, with_for_update=lock or None)
    if trigger is None:
        raise NotFoundError("trigger", trigger_id)
    return trigger


def show_trigger(session: Session, trigger_id: str) -> views.Trigger:
    return views.Trigger.model_validate(find_trigger(session, trigger_id))


def list_triggers(session: Session, *, after: str | None = None, limit: int = 20) -> Page[views.Trigger]:
    return page_of(session, newest_first(select(Trigger), Trigger.id, after), limit, views.Trigger.model_validate)


def _check(service: Service, trigger: Trigger) -> None:
    """Refuse a trigger that could never build."""
    model = Path(trigger.spec["model"])
    if trigger.ref and not is_branch_or_tag(trigger.ref):
        hint = "Name a branch or a tag: `main`, `refs/heads/main` or `refs/tags/v*`. Pull requests are never built."
        raise QuantkilnError("invalid_value", f"`{trigger.ref}` is neither a branch nor a tag.", hint, "ref")
    if trigger.kind is TriggerKind.HUGGINGFACE and not trigger.ref and not _can_move(trigger.spec["revision"] or ""):
        message = "With no `ref` the trigger follows the spec's `revision`, which is neither a branch nor a tag."
        raise QuantkilnError("invalid_value", message, "Remove `revision`: each event brings its own.", "spec.revision")
    if trigger.revision_from_ref and (trigger.kind is not TriggerKind.GITHUB or model.is_absolute()):
        message = "`revision_from_ref` is for a GitHub trigger whose model is on the Hub."
        raise QuantkilnError("invalid_value", message, "Remove it.", "revision_from_ref")
    if model.is_absolute():
        if trigger.kind is TriggerKind.HUGGINGFACE:
            message = f"A Hugging Face trigger builds a commit of a Hub model, and {model} is a folder."
            hint = "Name the Hub model, or use a `generic` or `github` trigger."
            raise QuantkilnError("invalid_value", message, hint, "spec.model")
        real_path(model, service.settings.local_roots, "spec.model")


def _can_move(revision: str) -> bool:
    return is_branch_or_tag(revision) and not re.fullmatch("[0-9a-f]{40}", revision)
