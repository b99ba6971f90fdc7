"""What a job came to, in a few lines."""

from pathlib import Path

from rich.text import Text

from app.cli.client import Document
from app.cli.output import print_problems, stdout
from app.cli.plan_table import describe_recipe
from app.core.errors import Problem
from app.core.plan.types import AcceptedPlan
from app.core.serving import build_serve_command
from app.core.spec import Spec
from app.core.text import format_bytes

_STYLES = {"verified": "bold green", "failed": "bold red"}


def print_summary(job: Document, folder: Path | None = None) -> None:
    """`folder` is where the checkpoint was downloaded to."""
    plan = AcceptedPlan.model_validate(job["plan"])
    verification = job["reports"].get("verification") or {}
    rows = {"Model": plan.source.id, "Recipe": describe_recipe(plan)}
    if artifact := job["artifact"]:
        size = sum(file["size"] for file in artifact["files"] if file["path"].endswith(".safetensors"))
        share = f" ({size / plan.source.bytes:.0%})" if plan.source.bytes else ""
        rows["Size"] = f"{format_bytes(plan.source.bytes)} -> {format_bytes(size)}{share}"
        rows["Perplexity"] = _perplexity(verification)
    if engine := verification.get("engine"):
        rows["Checked in"] = f"{engine} {verification['engine_version']}" + ("" if engine == "vllm" else ", not vLLM")
    if speed := verification.get("tokens_per_second"):
        rows["Speed"] = f"{speed:,.1f} tokens/s for one request, on {verification.get('gpu') or 'the CPU'}"
    if artifact:
        rows["Checkpoint"] = str(folder or artifact["id"])
    if job["status"] == "succeeded":
        local = folder and build_serve_command(Spec.model_validate(job["spec"]), plan, str(folder)).render()
        rows["Serve it"] = local or job["serve_command"]

    verdict = "" if job["verdict"] in (job["status"], "pending") else f", {job['verdict']}"
    stdout.print(Text(f"\n{job['id']} {job['status']}{verdict}", _STYLES.get(job["verdict"], "bold yellow")))
    for label, value in rows.items():
        stdout.print(Text.assemble((f"  {label:<12}", "dim"), value), soft_wrap=True)  # Unbroken, to be copied.
    if job["error"]:
        print_problems([Problem(**job["error"])], console=stdout)


def _perplexity(verification: Document) -> str:
    if verification.get("perplexity_ratio") is None:
        return "not measured"
    before, after = verification["baseline_perplexity"], verification["perplexity"]
    return f"{before:.2f} -> {after:.2f} ({verification['perplexity_ratio'] - 1:+.1%})"
