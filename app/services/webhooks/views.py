"""Triggers, endpoints and their logs, as the API and the dashboard show them. None holds a stored secret."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, computed_field

from app.core.errors import Problem
from app.core.spec import Spec
from app.core.states import JobStatus, Verdict
from app.core.webhooks import DeliveryStatus, EventType, FiringStatus, TriggerKind
from app.services.view_base import View

ShownOnce = Annotated[
    str | None, Field(repr=False, description="The secret, if the server made it. It is never shown again.")
]


class Trigger(View):
    id: str
    name: str
    kind: TriggerKind
    ref: str | None
    revision_from_ref: bool
    spec: Spec
    enabled: bool
    created_at: datetime

    @computed_field(description="Where the sender posts its events, on this server.")  # type: ignore[prop-decorator]
    @property
    def fire_path(self) -> str:
        return f"/v1/triggers/{self.id}/fire"


class CreatedTrigger(Trigger):
    secret: ShownOnce


class Firing(View):
    id: str
    trigger_id: str
    event: str
    """What the sender called it: `push`, `release.published`, `repo.content.update`, ..."""
    delivery_id: str | None
    """The sender's id for the event."""
    times_received: int
    repository: str | None
    ref: str | None
    commit: str | None
    """The commit that the event names, in the sender's repository."""
    revision: str | None
    """The Hub revision that the event chose. Null: the spec's own."""
    status: FiringStatus
    reason: str | None
    """Stable name of why it made no job, or none yet."""
    message: str
    problems: list[Problem]
    job_id: str | None
    """The job that it made. With the reason `already_built`, the earlier job."""
    created_at: datetime
    finished_at: datetime | None


class Endpoint(View):
    id: str
    name: str
    url: str
    events: list[str]
    enabled: bool
    disabled_reason: str | None
    """Set when the server disabled it."""
    created_at: datetime


class CreatedEndpoint(Endpoint):
    secret: ShownOnce


class JobNews(View):
    """A job at the moment of an event. `GET /v1/jobs/{id}` has the rest."""

    id: str
    status: JobStatus
    verdict: Verdict
    model: str
    commit: str | None
    metadata: dict[str, object]
    artifact_id: str | None
    serve_command: str | None
    error: Problem | None
    retry_of: str | None


class Message(View):
    """The body of a webhook."""

    type: EventType
    timestamp: datetime
    """When it happened. Messages can arrive out of order."""
    data: JobNews | Firing


class Attempt(View):
    at: datetime
    seconds: float
    status_code: int | None = None
    """Null when no reply came."""
    response: str | None = None
    """The start of the reply's body."""
    error: Problem | None = None


class Delivery(View):
    id: str
    """Sent as `webhook-id`, and the same in every attempt."""
    endpoint_id: str
    event: EventType
    job_id: str | None
    status: DeliveryStatus
    payload: Message
    attempts: list[Attempt]
    """The latest ones, oldest first."""
    next_attempt_at: datetime | None
    created_at: datetime
    finished_at: datetime | None
