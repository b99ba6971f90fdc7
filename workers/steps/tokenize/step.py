"""The step: choose the documents, encode and pack them, and say what was used."""

import hashlib
from pathlib import Path

import numpy as np

from app.core.datasets.facts import kind_of
from app.core.datasets.limits import dataset_error
from app.core.datasets.options import MIN_HELD_OUT_SAMPLES, least_calibration_tokens
from app.core.datasets.report import CalibrationReport
from app.core.spec.proof import Verify
from workers.steps.context import StepContext
from workers.steps.tokenize.encoder import Encoder
from workers.steps.tokenize.packing import Samples, Tokens, pack
from workers.steps.tokenize.selection import calibration_order, held_out_order
from workers.steps.tokenize.sources import Source, open_source

_MORE_TEXT = "Give more text, or use `builtin:python`. Rows that repeat count once."
_NO_SAMPLES = Samples(np.empty((0, 0), np.int32), [])


def tokenize(context: StepContext) -> None:
    calibration, verify = context.spec.calibration, context.spec.verify
    context.progress("Loading the tokenizer")
    encoder = Encoder(context.workspace.source, context.spec.trust_remote_code)
    context.progress(f"Reading {calibration.dataset}")
    source = open_source(calibration, context.request.dataset_file)
    for note in source.notes:
        context.warn(note)

    held_out = _hold_out(context, verify, source, encoder) if verify else None
    packed = _calibration_samples(context, source, encoder, held_out) if context.spec.needs_calibration else _NO_SAMPLES
    used = packed.used or (held_out.used if held_out else [])
    if encoder.folded_system_prompts:
        context.warn("The chat template takes no system message, so each was put before the user's first message.")

    report = CalibrationReport(
        dataset=source.name,
        config=source.config,
        split=source.split,
        column=calibration.column,
        commit=source.commit,
        kind=kind_of(sum(not isinstance(document, str) for document in used), len(used)),
        samples=len(packed.tokens),
        max_length=calibration.max_length,
        tokens=packed.tokens.size,
        seed=calibration.seed,
        sha256=_save(context.workspace.calibration_tokens, packed.tokens),
    )
    if held_out:
        report.held_out_samples = len(held_out.tokens)
        report.held_out_sha256 = _save(context.workspace.held_out_tokens, held_out.tokens)
    context.report("calibration", report)


def _calibration_samples(context: StepContext, source: Source, encoder: Encoder, held_out: Samples | None) -> Samples:
    calibration = context.spec.calibration
    wanted = calibration.samples * calibration.max_length
    documents = calibration_order(source.documents(wanted), wanted, calibration.seed, held_out.used if held_out else [])
    context.progress(f"Tokenizing {calibration.samples:,} samples of {calibration.max_length:,} tokens")
    packed = pack(documents, encoder, calibration.samples, calibration.max_length)
    floor = least_calibration_tokens(calibration)
    if packed.tokens.size < floor:
        message = (
            f"{calibration.dataset} fills {len(packed.tokens):,} samples of {calibration.max_length:,} tokens"
            f"{' beside the held-out text' if held_out else ''}, and calibration needs at least {floor:,} tokens."
        )
        raise dataset_error("too_little_text", message, _MORE_TEXT)
    if len(packed.tokens) < calibration.samples:
        context.warn(f"The text fills only {len(packed.tokens):,} of {calibration.samples:,} calibration samples.")
    return packed


def _hold_out(context: StepContext, verify: Verify, source: Source, encoder: Encoder) -> Samples:
    wanted = verify.samples * verify.max_length
    documents = held_out_order(source.documents(wanted), wanted)
    # The start of many documents says more than the whole of a few, when there are enough.
    held_out = pack(documents, encoder, verify.samples, verify.max_length, cut_documents=True)
    if len(held_out.tokens) < verify.samples:
        held_out = pack(documents, encoder, verify.samples, verify.max_length)
    if len(held_out.tokens) < MIN_HELD_OUT_SAMPLES:
        message = (
            f"{source.name} is too short to hold out {MIN_HELD_OUT_SAMPLES} samples of {verify.max_length:,} tokens "
            "and calibrate on the rest."
        )
        raise dataset_error("too_little_text", message, f"{_MORE_TEXT} Or lower `verify.max_length`.")
    if len(held_out.tokens) < verify.samples:
        context.warn(f"The text fills only {len(held_out.tokens):,} of {verify.samples:,} held-out samples.")
    return held_out


def _save(path: Path, tokens: Tokens) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, tokens)
    return hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()
