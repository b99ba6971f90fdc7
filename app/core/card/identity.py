"""What the checkpoint is called, where it comes from, and under which licence."""

import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from app.core.card.markdown import code, section
from app.core.datasets.report import CalibrationReport
from app.core.model.located import ModelRef
from app.core.plan.types import AcceptedPlan
from app.core.spec import Spec

_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_CACHED_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?", re.ASCII)
_LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")


def name_of(spec: Spec, plan: AcceptedPlan) -> str:
    if spec.publish:
        return spec.publish.repo.partition("/")[2]
    return f"{_base_model(plan.source).rpartition('/')[2]}-{plan.assignment.name}"


def mention(model: ModelRef) -> str:
    if hub_id := _hub_id(model):
        return f"[{code(hub_id)}](https://huggingface.co/{hub_id})"
    return f"the local model {code(_base_model(model))}"


def front_matter(plan: AcceptedPlan, calibration: CalibrationReport | None, verdict: str) -> str:
    fields: dict[str, Any] = {"base_model": _base_model(plan.source), "base_model_relation": "quantized"}
    # The Hub takes only its own identifiers here. The credit section gives the licence as it was stated.
    stated = (plan.source.license or "unknown").lower()
    fields["license"] = stated if _LICENCE_ID.fullmatch(stated) else "other"
    fields["library_name"] = "transformers"
    fields["pipeline_tag"] = "image-text-to-text" if plan.output.has_vision else "text-generation"
    if calibration and calibration.tokens and calibration.commit and _HUB_ID.fullmatch(calibration.dataset):
        fields["datasets"] = [calibration.dataset]
    methods = [group.method.type for group in plan.assignment.groups]
    fields["tags"] = [
        *dict.fromkeys([*methods, plan.assignment.container]),
        "vllm",
        "quantkiln",
        f"quantkiln-{verdict}",
    ]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def credit(plan: AcceptedPlan) -> str:
    paragraphs = [f"The model is the work of the authors of {mention(plan.source)}. {_licence(plan.source)}"]
    if plan.wrapper:
        borrowed = "The config, vision tower, MTP tensors and processor files come from"
        paragraphs.append(f"{borrowed} {mention(plan.wrapper)}. {_licence(plan.wrapper)}")
    return section("Credit and licence", *paragraphs)


def _licence(model: ModelRef) -> str:
    if model.license in (None, "", "unknown"):
        return "It states no licence, so ask its authors before you use or share this checkpoint."
    if model.license == "other":
        return "It has a licence of its own, given on its card, and that applies to this checkpoint too."
    return f"Its licence is {code(model.license)}, and that applies to this checkpoint too."


def _hub_id(model: ModelRef) -> str | None:
    if snapshot := _CACHED_SNAPSHOT.fullmatch(model.id):
        return "/".join(snapshot.groups())
    return model.id if _HUB_ID.fullmatch(model.id) else None


def _base_model(model: ModelRef) -> str:
    """A folder goes by its name: the Hub refuses a card whose `base_model` is not shaped like an id."""
    words = re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", PurePosixPath(model.id).name)
    return _hub_id(model) or "-".join(words)[:96] or "model"
