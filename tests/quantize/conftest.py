import numpy as np
import pytest

from app.core.protocol import REQUEST_FILE, StepRequest
from tests.support.steps import SMALL_JOB, Build
from tests.support.tiny_models import VOCABULARY
from workers.runtime.machine import find_gpus
from workers.steps.context import StepContext


@pytest.fixture
def prepared(tmp_path_factory):
    """A fetched and tokenized build, for steps that run in this process to spare each case the import of torch."""
    from workers.steps.fetch import fetch

    def prepare(model, resume_folder=None, any_gpu=False, **spec):
        build = Build.of({**SMALL_JOB, "model": str(model), **spec}, tmp_path_factory.mktemp("build"))
        parts = {"spec": build.spec, "plan": build.plan, "workspace": build.workspace}
        request = StepRequest(
            job_id="job_test", resume_folder=resume_folder, gpus=find_gpus() if any_gpu else [], **parts
        )
        (build.workspace.root / REQUEST_FILE).write_text(request.model_dump_json())
        context = StepContext(build.workspace.root)
        context.request.reports = context.reports
        fetch(context)
        np.save(build.workspace.calibration_tokens, np.random.default_rng(0).integers(12, VOCABULARY, (24, 128)))
        return context

    return prepare


@pytest.fixture
def built(prepared):
    """Quantized, exported, and passed by the audit."""
    from workers.steps.audit import audit_checkpoint
    from workers.steps.export.checkpoint import export
    from workers.steps.quantize.step import quantize

    def build(model, **spec):
        context = prepared(model, **spec)
        for step in (quantize, export, audit_checkpoint):
            step(context)
        return context

    return build
