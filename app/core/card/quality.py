"""The card's sections on the quality gate, the audit and the coding scores."""

from app.core.audit.report import AuditReport
from app.core.card.build import versions
from app.core.card.markdown import bullets, code, facts, section, table, text
from app.core.proof.evaluation import SUITE_TITLES, EvaluationReport, Score
from app.core.proof.verification import Verification

NOT_MEASURED = "Not measured."


def quality_section(report: Verification | None) -> str:
    if report is None:
        return section("Quality", NOT_MEASURED)
    method = f"Against the original, on the same {report.tokens:,} held-out tokens in {report.samples} sequences."
    probes = [
        {"Probe": probe.name.replace("_", " "), "Result": _outcome(probe.status), "Detail": text(probe.detail)}
        for probe in report.probes
    ]
    runtime = {
        "Engine": f"{report.engine} {text(report.engine_version)}",
        "Hardware": f"{report.gpu_count} x {text(report.gpu)}" if report.gpu else "CPU",
        "Arithmetic that ran": text(report.verified) + (f", {text(report.dtype)}" if report.dtype else ""),
        "KV cache": code(report.kv_cache_dtype or ""),
        "Kernel": code(report.kernel or ""),
        "Versions": versions(report.versions),
    }
    notes = [f"KL divergence: {report.kl_method}"] if report.kl_method else []
    return section(
        "Quality",
        method if report.tokens else None,
        _measures(report),
        table(probes),
        facts(runtime),
        bullets(map(text, [*notes, *report.notes])),
    )


def audit_section(report: AuditReport | None) -> str:
    if report is None:
        return section("Audit", "Not run.")
    summary = (
        f"{_outcome('passed' if report.passed else 'failed')}. It decoded {report.quantized_modules:,} quantized "
        f"modules and compared {report.untouched_tensors:,} untouched tensors with the original's."
    )
    if report.error is not None:
        summary += f" The relative error of the quantized weights is {report.error:.4f}"
        worst = max(report.layers, key=lambda layer: layer.worst_error, default=None)
        summary += f", and at worst {worst.worst_error:.4f}, in {code(worst.worst_module)}." if worst else "."
    findings = bullets(f"{finding.severity.capitalize()}: {text(finding.message)}" for finding in report.findings)
    return section("Audit", summary[:1].upper() + summary[1:], findings)


def coding_section(report: EvaluationReport | None) -> str:
    scores = [row for row in report.rows if row.subject == "quantized"] if report else []
    if report is None or not scores:
        return section("Coding", NOT_MEASURED)
    notes = [f"pass@1 from one answer a task, with a 95% Wilson interval, checked by {text(report.harness)}."]
    if any(score.tasks < score.suite_tasks for score in scores):
        notes.append("**Only a part of the tasks ran**, so these scores cannot be compared with published ones.")
    if any(score.prompting == "completion" for score in scores):
        notes.append("The model has no chat template, so it continued each task's text.")
    if any(report.original_of(score) for score in scores):
        notes.append("Lost and gained count the tasks that only the original, or only this checkpoint, solved.")
    return section("Coding", " ".join(notes), table([_score_row(score, report.original_of(score)) for score in scores]))


def _measures(report: Verification) -> str:
    limits = {limit.name: limit for limit in report.limits}

    def row(title: str, name: str, value: float | None, style: str, bound: str, suffix: str = "") -> dict[str, str]:
        limit = next((limit for known, limit in limits.items() if known == name), None)
        return {
            "Measure": title,
            "Value": "not measured" if value is None else f"{value:{style}}{suffix}",
            "Limit": f"{bound} {limit.limit:{style}}" if limit else "",
            "Result": _outcome("passed" if limit.passed else "failed") if limit else "",
        }

    interval = report.perplexity_ratio_interval
    within = f" (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
    return table(
        [
            row("Perplexity, original", "", report.baseline_perplexity, ",.3f", ""),
            row("Perplexity, quantized", "", report.perplexity, ",.3f", ""),
            row("Perplexity ratio", "perplexity_ratio", report.perplexity_ratio, ".3f", "at most", within),
            row("Top-1 agreement", "top1_agreement", report.top1_agreement, ".1%", "at least"),
            row("KL divergence, nats a token", "kl_divergence", report.kl_divergence, ".4f", "at most"),
        ]
    )


def _score_row(score: Score, original: Score | None) -> dict[str, str | None]:
    settings = [f"temperature {score.temperature:g}", f"up to {score.max_tokens:,} tokens"]
    settings += [code(f"{name}={value}") for name, value in score.chat_template_kwargs.items()]
    ours, theirs = set(score.failed_tasks), set(original.failed_tasks if original else ())
    return {
        "Suite": SUITE_TITLES[score.suite],
        "Mode": f"{text(score.mode)} ({', '.join(settings)})",
        "Tasks": f"{score.tasks} of {score.suite_tasks}",
        "pass@1": _pass_rate(score),
        "Original": _pass_rate(original) if original else None,
        "Lost, gained": f"{len(ours - theirs)}, {len(theirs - ours)}" if original else None,
        "Base tests only": f"{score.base_pass_at_1:.1%}",
        "Answers cut off": str(score.truncated),
    }


def _pass_rate(score: Score) -> str:
    return f"{score.pass_at_1:.1%} ({score.interval[0]:.1%} to {score.interval[1]:.1%})"


def _outcome(status: str) -> str:
    return "**FAILED**" if status == "failed" else status
