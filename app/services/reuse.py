"""Taking the checkpoint of an identical build instead of quantizing again."""

import hashlib
import json
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.plan.types import AcceptedPlan
from app.core.spec import Spec
from app.core.states import RunStatus
from app.db.models import Checkpoint, StageRun
from app.services.transitions import advance, close_run, give_checkpoint


def build_key(spec: Spec, plan: AcceptedPlan, dataset_digest: str | None) -> str:
    """A digest of all that decides the checkpoint and its evidence, but for the worker's versions."""
    recipe = {
        "models": [[model.id, model.fingerprint] for model in (plan.source, plan.wrapper) if model],
        "resolved": {"method": plan.method.identity(), "backend": plan.backend, "save_format": plan.save_format},
        "modules": spec.modules.model_dump(mode="json"),
        "calibration": spec.calibration.model_dump(mode="json", exclude={"dataset"}),
        "dataset": dataset_digest or spec.calibration.dataset,
        "trust_remote_code": spec.trust_remote_code,
        "held_out": spec.verify and [spec.verify.samples, min(spec.verify.max_length, plan.serving.max_model_len)],
    }
    # These are left out where unset, so that builds from before they existed keep their keys.
    recipe |= spec.model_dump(mode="json", include={name for name in ("rules", "kv_cache") if getattr(spec, name)})
    if spec.rules:
        recipe["ruled"] = [group.method.identity() for group in plan.assignment.groups]
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()


def find_identical(session: Session, key: str, versions: Sequence[dict[str, str]]) -> Checkpoint | None:
    """The newest checkpoint that a worker with one of these sets of versions would build again."""
    same = select(Checkpoint).where(Checkpoint.build_key == key, Checkpoint.reusable).order_by(Checkpoint.id.desc())
    found = next((checkpoint for checkpoint in session.scalars(same).all() if checkpoint.versions in versions), None)
    return found and hold_checkpoint(session, found.id)


def hold_checkpoint(session: Session, checkpoint_id: str) -> Checkpoint | None:
    """Keep a reusable checkpoint from being deleted until this transaction ends."""
    held = select(Checkpoint).where(Checkpoint.id == checkpoint_id, Checkpoint.reusable)
    return session.scalar(held.with_for_update(read=True))


def reuse_checkpoint(session: Session, run: StageRun, checkpoint: Checkpoint) -> None:
    give_checkpoint(run.job, checkpoint)
    close_run(session, run, RunStatus.REUSED, f"Reusing the checkpoint that {checkpoint.built_by} built.")
    advance(session, run)
