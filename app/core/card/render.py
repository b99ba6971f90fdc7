"""Put the card together, with its verdict first."""

from app.core.audit.report import AuditReport
from app.core.card.build import model_section, rebuild_section, recipe_section, serving_section
from app.core.card.identity import credit, front_matter, mention, name_of
from app.core.card.markdown import code, text
from app.core.card.quality import audit_section, coding_section, quality_section
from app.core.card.speed import speed_section
from app.core.errors import Problem
from app.core.plan.types import AcceptedPlan
from app.core.proof.verification import Verification
from app.core.reports import Reports, StoredReports
from app.core.spec import Spec


def render_card(spec: Spec, plan: AcceptedPlan, reports: StoredReports, error: Problem | None = None) -> str:
    """The checkpoint's README.md. The same arguments always give the same text."""
    known = Reports.model_validate(reports)
    calibration, audit, verification = known.calibration, known.audit, known.verification
    verdict, statement = _verdict(audit, verification, error)
    # A failed job has published nothing, so its card names no repository.
    shown = spec.model_copy(update={"publish": None}) if verdict != "verified" else spec
    blocks = [
        front_matter(plan, calibration, verdict),
        f"# {text(name_of(spec, plan))}",
        f"> {statement}",
        f"{plan.assignment.name} quantization of {mention(plan.source)}. Quantkiln built it and wrote this card.",
        model_section(plan, known.export),
        recipe_section(plan, calibration, known.quantization),
        serving_section(shown, plan, verification),
        quality_section(verification),
        audit_section(audit),
        speed_section(known.benchmark),
        coding_section(known.evaluation),
        credit(plan),
        rebuild_section(spec, plan, calibration),
    ]
    return "\n\n".join(blocks) + "\n"


def _verdict(audit: AuditReport | None, verification: Verification | None, error: Problem | None) -> tuple[str, str]:
    missed = any(report is not None and not report.passed for report in (audit, verification))
    if missed or error:
        if missed:
            opening = "This checkpoint did not pass its checks. Do not serve it."
        elif verification:
            opening = "The checkpoint passed the quality gate, but its job failed afterwards."
        else:
            opening = "The job failed before this checkpoint was verified."
        cause = f" {text(error.message)} {text(error.hint)} ({code(error.code)})" if error else ""
        return "failed", f"**FAILED.** {opening}{cause}"
    if verification is None:
        return "not-verified", "**NOT VERIFIED.** This checkpoint has not been compared with the original."
    engine = "vLLM" if verification.engine == "vllm" else "transformers"
    statement = f"**Verified in {engine} {text(verification.engine_version)}** on "
    statement += f"{text(verification.gpu) if verification.gpu else 'a CPU'} ({text(verification.verified)})"
    if verification.perplexity_ratio is not None:
        statement += f": perplexity is {verification.perplexity_ratio:.3f} times the original's"
    caveat = "" if verification.engine == "vllm" else " **It has not been run in vLLM** (`engine: transformers`)."
    return "verified", f"{statement}.{caveat}"
