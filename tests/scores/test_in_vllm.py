import pytest

from app.core.card import render_card
from tests.support.steps import SMALL_JOB, Build
from tests.support.tiny_models import copy_of, tiny_model
from tests.support.vllm_cpu import vllm_command
from workers.steps.catalog import VERIFY


@pytest.mark.slow
def test_real_vllm_answers_every_mode(suites, tmp_path):
    """The requests are under test, so the source stands in for a checkpoint. Random weights solve nothing."""
    modes = [{"name": "greedy"}, {"name": "warm", "temperature": 0.4, "chat_template_kwargs": {"reasoning": False}}]
    evaluate = {"suites": ["humaneval_plus", "mbpp_plus"], "modes": modes, "limit": 2, "max_tokens": 16}
    build = Build.of(SMALL_JOB | {"model": str(tiny_model("llama")), "verify": None, "evaluate": evaluate}, tmp_path)
    build.workspace.checkpoint.symlink_to(tiny_model("llama"))
    rows = build.run(VERIFY, vllm=vllm_command()).reports["evaluation"]["rows"]
    assert [(row["suite_tasks"], row["mode"], row["passed"], row["prompting"]) for row in rows] == [
        (tasks, mode, 0, "chat") for tasks in (164, 378) for mode in ("greedy", "warm")
    ]
    assert sum(row["truncated"] for row in rows) > 0
    assert "| 2 of 378 | 0.0% " in render_card(build.spec, build.plan, build.reports)


@pytest.mark.slow
def test_real_vllm_continues_the_prompts_of_a_model_with_no_template(suites, tmp_path):
    model = copy_of(tiny_model("llama"), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    evaluate = {"suites": ["humaneval_plus", "mbpp_plus"], "limit": 2, "max_tokens": 16}
    build = Build.of(SMALL_JOB | {"model": str(model), "verify": None, "evaluate": evaluate}, tmp_path / "work")
    build.workspace.checkpoint.symlink_to(model)
    rows = build.run(VERIFY, vllm=vllm_command()).reports["evaluation"]["rows"]
    assert [(row["tasks"], row["prompting"]) for row in rows] == [(2, "completion")] * 2
