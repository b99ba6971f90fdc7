from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.steps import SMALL_JOB, plan_of
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def test_a_model_too_big_for_memory_is_offloaded_and_scores_the_same(tmp_path, monkeypatch):
    from workers.steps.verify import loading
    from workers.steps.verify.local_model import LocalModel

    folder, warnings = tiny_model("qwen3_moe"), []
    plan = plan_of(SMALL_JOB | {"model": str(folder)})
    context = SimpleNamespace(
        spec=SimpleNamespace(trust_remote_code=False), plan=plan, folder=tmp_path, warn=warnings.append
    )
    tokens = np.random.default_rng(0).integers(20, 1000, (2, 32))

    def logprobs():
        model = LocalModel(loading.load_model(context, folder, images=False), folder, False, images=False)
        return model.score(tokens, lambda done: None).target_logprobs

    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    in_memory = logprobs()
    assert warnings == []
    monkeypatch.setattr(loading, "_RAM_SHARE", 0.7 * plan.source.bytes / loading.psutil.virtual_memory().available)
    assert np.abs(logprobs() - in_memory).mean() < 0.02
    assert "offloaded" in warnings[0]
