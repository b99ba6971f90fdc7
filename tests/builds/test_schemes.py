"""Schemes beyond the reference builds', through the API and both pools into real vLLM."""

import pytest

from app.core.model.smoothing import FACTORS_FILE
from tests.support.schemes import RECIPES
from tests.support.steps import SMALL_JOB
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def job(model_type, **fields):
    return SMALL_JOB | {"model": str(tiny_model(model_type)), "serve": {"max_model_len": 512}} | fields


def test_smoothed_and_solved_schemes_serve_together_with_an_fp8_kv_cache(build):
    done = build(job("qwen3_moe", **RECIPES["mixed-solved"]))

    assert done.verification["verified"] == "INT4 W4A16 + FP8 weights only + INT8 weights only"
    assert {"ReferenceFp8LinearKernel", "ReferenceLinearKernel"} < set(done.verification["kernel"].split(", "))
    assert done.verification["kv_cache_dtype"] == "fp8"
    assert done.verification["top1_agreement"] > 0.6
    assert "--kv-cache-dtype fp8" in done.job["serve_command"]
    assert (done.checkpoint / FACTORS_FILE).is_file()
    card = (done.checkpoint / "README.md").read_text()
    assert all(words in card for words in ("SmoothQuant", "AWQ scaling", "FP8 KV cache", "kv_cache: fp8", "rules:"))


def test_fp8_holds_out_text_but_calibrates_on_none(build):
    done = build(job("gemma3_text", method="fp8"))

    calibration = done.job["reports"]["calibration"]
    assert (calibration["tokens"], calibration["held_out_samples"]) == (0, 4)
    assert "| Calibration | none needed |" in (done.checkpoint / "README.md").read_text()
    assert done.verification["top1_agreement"] > 0.8
