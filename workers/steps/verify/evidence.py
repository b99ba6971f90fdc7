"""What the baseline step leaves for the verify stage."""

from dataclasses import dataclass

import numpy as np

from app.core.errors import QuantkilnError
from app.core.proof.behaviour import Behaviour
from app.core.proof.quality import Scores, Tokens
from app.core.protocol import Workspace

_SCORES_FILE = "baseline_scores.npz"
_BEHAVIOUR_FILE = "baseline_behaviour.json"


@dataclass(frozen=True)
class Baseline:
    tokens: Tokens
    scores: Scores
    behaviour: Behaviour

    def save(self, workspace: Workspace) -> None:
        self.scores.save(workspace.evidence / _SCORES_FILE)
        (workspace.evidence / _BEHAVIOUR_FILE).write_text(self.behaviour.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, workspace: Workspace) -> "Baseline":
        try:
            scores = Scores.load(workspace.evidence / _SCORES_FILE)
            behaviour = Behaviour.model_validate_json((workspace.evidence / _BEHAVIOUR_FILE).read_bytes())
        except FileNotFoundError:
            raise QuantkilnError(
                "baseline_missing",
                "This checkpoint was built without scoring the original, so there is nothing to compare it with.",
                "Submit the spec again with `reuse: false`.",
            ) from None
        return cls(held_out_tokens(workspace), scores, behaviour)


def held_out_tokens(workspace: Workspace) -> Tokens:
    return np.asarray(np.load(workspace.held_out_tokens), dtype=np.int64)
