"""Coding scores: HumanEval+ and MBPP+, asked of a running vLLM and checked in the sandbox."""

from workers.steps.evaluate.scoring import check_can_evaluate, run_evaluation

__all__ = ["check_can_evaluate", "run_evaluation"]
