"""Plans."""

from fastapi import APIRouter

from app.api.bodies import SPEC_BODY, SpecBody
from app.api.dependencies import Reader, ServiceDep
from app.api.errors import problem_responses
from app.core.plan.types import Plan
from app.services.admission import plan_spec

router = APIRouter(tags=["plans"])


@router.post("/plans", openapi_extra=SPEC_BODY, responses=problem_responses(413))
def create_plan(_: Reader, service: ServiceDep, spec: SpecBody) -> Plan:
    """What a job would do and need, with every problem in `problems`. Stores nothing.

    Only a body that is not a valid spec gets 422.
    """
    return plan_spec(service, spec).plan
