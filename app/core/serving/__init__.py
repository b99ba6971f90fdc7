"""How a checkpoint is served by vLLM."""

from app.core.plan.proof_checks import gpus_for_verify, serving_problems
from app.core.serving.builder import build_serve_command
from app.core.serving.command import ServeCommand, Setting

__all__ = ["ServeCommand", "Setting", "build_serve_command", "gpus_for_verify", "serving_problems"]
