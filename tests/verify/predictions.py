import numpy as np

from app.core.proof.quality import TOP_K, Scores


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def toy_text(samples=8, length=64, vocabulary=200):
    """Tokens, and the logits that they were drawn from."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, (samples, length - 1, vocabulary))
    drawn = (logits + random.gumbel(size=logits.shape)).argmax(axis=-1)
    return np.column_stack([np.arange(samples), drawn]), logits


def scores_of(logits, tokens):
    logprobs = log_softmax(logits).astype(np.float32)
    top = np.argsort(-logprobs, axis=-1)[..., :TOP_K]
    targets = np.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0]
    return Scores(targets, top.astype(np.int32), np.take_along_axis(logprobs, top, axis=-1))
