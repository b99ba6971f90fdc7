import numpy as np
import pytest

from app.core.proof.gate_failure import gate_failure
from app.core.proof.quality import check_limits, compare
from app.core.proof.verification import Verification
from app.core.spec.proof import Verify
from tests.verify.predictions import log_softmax, scores_of, toy_text

TOKENS, LOGITS = toy_text()
ORIGINAL = scores_of(LOGITS, TOKENS)


def noisy(size):
    return LOGITS + np.random.default_rng(1).normal(0, size, LOGITS.shape)


def failure_of(logits, **limits):
    quality = compare(ORIGINAL, scores_of(logits, TOKENS), TOKENS)
    runtime = {"engine": "vllm", "engine_version": "0", "verified": "W4A16", "startup_seconds": 0}
    limits = check_limits(quality, Verify(**limits))
    return gate_failure(Verification(**runtime, **dict(quality), passed=False, limits=limits))


def test_a_model_is_at_no_distance_from_itself():
    quality = compare(ORIGINAL, ORIGINAL, TOKENS)
    assert (quality.perplexity_ratio, quality.top1_agreement, quality.kl_divergence) == (1, 1, 0)
    assert (quality.perplexity_ratio_interval, quality.tokens) == ((1, 1), 8 * 63)


@pytest.mark.parametrize("noise", [0.2, 0.6, 1.5])
def test_figures_match_those_from_the_full_distributions(noise):
    log_p, log_q = log_softmax(LOGITS), log_softmax(noisy(noise))
    quality = compare(ORIGINAL, scores_of(noisy(noise), TOKENS), TOKENS)
    ratio = np.exp(np.take_along_axis(log_p - log_q, TOKENS[:, 1:, None], axis=-1).mean())
    exact_kl = (np.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean()
    assert quality.perplexity_ratio == pytest.approx(ratio, rel=1e-3)
    assert quality.perplexity / quality.baseline_perplexity == pytest.approx(ratio, rel=1e-3)
    assert quality.perplexity_ratio_interval[0] < ratio < quality.perplexity_ratio_interval[1]
    assert quality.top1_agreement == pytest.approx((log_p.argmax(-1) == log_q.argmax(-1)).mean(), abs=1e-4)
    assert 0.85 * exact_kl < quality.kl_divergence <= exact_kl


def test_a_short_context_is_compared_with_the_same_positions_of_the_original():
    quality = compare(ORIGINAL, ORIGINAL.first(20), TOKENS[:, :21])
    assert (quality.perplexity_ratio, quality.tokens) == (1, 8 * 20)


def test_either_of_two_tied_favourites_agrees():
    tied = LOGITS.copy()
    tied[..., :2] = 30
    tipped = tied.copy()
    tipped[..., 1] += 0.1
    assert compare(scores_of(tied, TOKENS), scores_of(tipped, TOKENS), TOKENS).top1_agreement == 1


def test_one_nan_leaves_no_figure_to_pass():
    broken = scores_of(LOGITS, TOKENS)
    broken.target_logprobs[3, 7] = np.nan
    quality = compare(ORIGINAL, broken, TOKENS)
    assert not broken.finite
    assert quality.perplexity_ratio is None


def test_an_absurd_loss_still_gives_a_number():
    wrecked = scores_of(LOGITS, TOKENS)
    wrecked.target_logprobs[:] = -5000
    assert 1e30 < compare(ORIGINAL, wrecked, TOKENS).perplexity_ratio < float("inf")


@pytest.mark.parametrize(
    ("limit", "says"),
    [
        ({"max_perplexity_ratio": 1.001}, "above the limit of 1.001"),
        ({"min_top1_agreement": 0.99}, "below the limit of 99.0%"),
        ({"max_kl_divergence": 0.001}, "above the limit of 0.001"),
    ],
)
def test_each_limit_fails_with_its_figure_and_its_field(limit, says):
    assert failure_of(noisy(0.5)) is None
    problem = failure_of(noisy(0.5), **limit).problem
    assert (problem.code, problem.field) == ("quality_gate_failed", f"verify.{next(iter(limit))}")
    assert says in problem.message
    assert "calibration" in problem.hint


def test_misread_weights_are_not_blamed_on_the_recipe():
    assert "reading the weights wrongly" in failure_of(LOGITS[..., ::-1]).problem.hint
