"""Planning a spec against this service: its roots, allow-list, uploads and workers."""

from dataclasses import dataclass
from functools import partial

from app.core.errors import InvalidSpecError
from app.core.plan.types import AcceptedPlan
from app.core.spec import Spec
from app.services.context import Service
from app.services.datasets import uploaded_data, with_upload_column
from app.services.planning import Assessment, Surroundings, assess
from app.services.workers import live_workers
from app.settings import reveal


@dataclass(frozen=True)
class Build:
    """A spec that has no problems."""

    spec: Spec
    plan: AcceptedPlan
    dataset_digest: str | None


def plan_spec(service: Service, spec: Spec) -> Assessment:
    """May wait on the Hub, so call it outside any transaction."""
    with service.db.read() as session:
        workers = [worker.facts for worker in live_workers(session)]
        spec = with_upload_column(session, spec)
    settings = service.settings
    surroundings = Surroundings(
        token=reveal(settings.hf_token),
        roots=settings.local_roots,
        trusted_models=settings.trusted_models,
        workers=workers,
        find_upload=partial(uploaded_data, service),
    )
    return assess(spec, surroundings)


def accept_spec(service: Service, spec: Spec) -> Build:
    assessment = plan_spec(service, spec)
    if assessment.plan.problems:
        raise InvalidSpecError(assessment.plan.problems)
    return Build(assessment.spec, AcceptedPlan.model_validate(assessment.plan.model_dump()), assessment.dataset_digest)
