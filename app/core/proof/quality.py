"""How far a checkpoint's predictions lie from the original's, on identical tokens."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from app.core.proof.verification import Limit, Quality
from app.core.spec.proof import Verify

TOP_K = 20  # The most that vLLM returns without being reconfigured.
KL_METHOD = (
    f"A lower bound: exact over the tokens in both models' top {TOP_K} and the true next token, "
    "with all others as one outcome."
)
_RESAMPLES = 2000
_LEAST_MASS = 1e-6  # Below this, what the listed tokens leave over is rounding error.
_LARGEST_LOSS = 80.0  # Keeps a wrecked model's perplexity finite.

Tokens = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    """Predictions of every token but a sequence's first: [samples, positions] and [..., TOP_K], best first."""

    target_logprobs: NDArray[np.float32]
    top_tokens: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.target_logprobs).all() and np.isfinite(self.top_logprobs).all())

    @property
    def perplexity(self) -> float:
        return float(np.exp(self.losses.mean()))

    @property
    def losses(self) -> Floats:
        """The mean of each sequence."""
        return np.asarray(np.minimum(-self.target_logprobs.mean(axis=1, dtype=np.float64), _LARGEST_LOSS))

    def first(self, positions: int) -> "Scores":
        return Scores(**{name: array[:, :positions] for name, array in vars(self).items()})

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "Scores":
        with np.load(path) as arrays:
            return cls(**arrays)

    @classmethod
    def join(cls, parts: list["Scores"]) -> "Scores":
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])})


def compare(original: Scores, quantized: Scores, tokens: Tokens) -> Quality:
    """`quantized` may cover only the start of each sequence, when the served context is short."""
    samples, positions = quantized.target_logprobs.shape
    original = original.first(positions)
    quality = Quality(baseline_perplexity=round(original.perplexity, 4), samples=samples, tokens=samples * positions)
    if not quantized.finite:
        return quality
    # Tokens of one sequence are not independent, so whole sequences are resampled.
    gaps = quantized.losses - original.losses
    resampled = np.random.default_rng(0).choice(gaps, (_RESAMPLES, samples)).mean(axis=1)
    low, high = np.exp(np.percentile(resampled, [2.5, 97.5]))
    targets = tokens[:, 1 : positions + 1]
    quality.perplexity = round(quantized.perplexity, 4)
    quality.perplexity_ratio = round(float(np.exp(gaps.mean())), 4)
    quality.perplexity_ratio_interval = (round(float(low), 4), round(float(high), 4))
    quality.top1_agreement = round(_top1_agreement(original, quantized), 4)
    quality.kl_divergence = round(float(np.mean([_kl(original, quantized, targets, i) for i in range(samples)])), 6)
    quality.kl_method = KL_METHOD
    return quality


def check_limits(quality: Quality, verify: Verify) -> list[Limit]:
    ratio, agreement, divergence = quality.perplexity_ratio, quality.top1_agreement, quality.kl_divergence
    if ratio is None or agreement is None or divergence is None:
        return []
    most_ratio, least_agreement, most_kl = (
        verify.max_perplexity_ratio,
        verify.min_top1_agreement,
        verify.max_kl_divergence,
    )
    return [
        Limit(name="perplexity_ratio", value=ratio, limit=most_ratio, passed=ratio <= most_ratio),
        Limit(name="top1_agreement", value=agreement, limit=least_agreement, passed=agreement >= least_agreement),
        Limit(name="kl_divergence", value=divergence, limit=most_kl, passed=divergence <= most_kl),
    ]


def _top1_agreement(original: Scores, quantized: Scores) -> float:
    # 16-bit logits often tie for first place, and then either token is the original's choice.
    best = original.top_logprobs == original.top_logprobs[..., :1]
    return float((best & (original.top_tokens == quantized.top_tokens[..., :1])).any(axis=-1).mean())


def _kl(original: Scores, quantized: Scores, targets: Tokens, sample: int) -> float:
    """Merging outcomes can only lower a divergence, so this never overstates it."""
    listed = original.top_tokens[sample]
    matches = listed[:, :, None] == quantized.top_tokens[sample][:, None, :]
    shared = matches.any(axis=-1) & (listed != targets[sample][:, None])
    counted = np.column_stack([shared, np.ones(len(shared), dtype=bool)])
    matched = (matches * quantized.top_logprobs[sample][:, None, :]).sum(axis=-1)
    log_p = np.column_stack([original.top_logprobs[sample], original.target_logprobs[sample]]).astype(np.float64)
    log_q = np.column_stack([matched, quantized.target_logprobs[sample]]).astype(np.float64)
    p, q = np.exp(log_p) * counted, np.exp(log_q) * counted
    rest_p, rest_q = (np.maximum(1 - mass.sum(axis=-1), _LEAST_MASS) for mass in (p, q))
    divergence = (p * (log_p - log_q)).sum(axis=-1) + rest_p * np.log(rest_p / rest_q)
    return float(np.maximum(divergence, 0).mean())
