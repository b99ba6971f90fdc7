"""The form for a new job, with its plan."""

import hashlib
import secrets
from collections.abc import Sequence

from fastapi import APIRouter, Request, Response

from app.core.errors import InvalidSpecError, Problem
from app.core.plan.types import Plan
from app.core.spec import Spec
from app.dashboard import spec_form
from app.dashboard.access import Fields, Form, Reader, ServiceDep, Writer
from app.dashboard.form_fields import GROUPS
from app.dashboard.pages.datasets import recent_uploads
from app.dashboard.presets import load_presets
from app.dashboard.rendering import redirect, render
from app.services import datasets, jobs
from app.services.admission import plan_spec
from app.services.context import Service
from app.services.errors import NotFoundError

router = APIRouter(prefix="/new")


@router.get("")
def show_form(
    _: Reader, request: Request, service: ServiceDep, preset: str = "", clone: str = "", dataset: str = ""
) -> Response:
    """The plan may wait on the Hub, so the page asks for it once it is shown."""
    form = spec_form.form_of(None)
    with service.db.read() as session:
        if clone:
            form = spec_form.form_of(jobs.show_job(session, clone).spec)
        elif dataset:
            upload = datasets.find_dataset(session, dataset)
            chosen = [("calibration.dataset", upload.id), ("calibration.column", upload.column or "")]
            form = Fields([*form.multi_items(), *chosen])
        elif preset in load_presets():
            form = spec_form.form_of(load_presets()[preset].spec)
        elif preset:
            raise NotFoundError("preset", preset, "The page for a new job lists them.")
    return _page(request, service, form)


@router.post("/plan")
def show_plan(request: Request, service: ServiceDep, form: Form) -> Response:
    try:
        spec = spec_form.spec_of(form)
    except InvalidSpecError as error:
        untouched = [(problem.code, problem.field) for problem in error.problems] == [("missing_field", "model")]
        return _page(request, service, form, problems=[] if untouched else error.problems)
    plan = plan_spec(service, spec).plan
    return _page(request, service, form, spec, plan, plan.problems)


@router.post("")
def start_job(key: Writer, request: Request, service: ServiceDep, form: Form) -> Response:
    spec = None
    try:
        spec = spec_form.spec_of(form)
        # A form that is sent twice makes one job, unless it was edited in between.
        once = hashlib.sha256(f"{form.get('nonce') or secrets.token_hex()}{spec!r}".encode()).hexdigest()
        submission = jobs.submit_spec(service, spec, key_id=key.id, idempotency_key=f"dashboard-{once}")
    except InvalidSpecError as error:
        return _page(request, service, form, spec, problems=error.problems, status=422)
    return redirect(f"/jobs/{submission.job_id}")


def _page(
    request: Request,
    service: Service,
    form: Fields,
    spec: Spec | None = None,
    plan: Plan | None = None,
    problems: Sequence[Problem] = (),
    status: int = 200,
) -> Response:
    return render(
        request,
        "new_job.html",
        status=status,
        groups=GROUPS,
        form=form,
        spec_form=spec_form,
        nonce=form.get("nonce") or secrets.token_hex(16),
        presets=load_presets(),
        preset=request.query_params.get("preset"),
        uploads=recent_uploads(service).data,
        upload_limit=service.settings.max_upload_bytes,
        spec=spec,
        plan=plan,
        problems=problems,
        placed=spec_form.problems_by_control(problems),
    )
