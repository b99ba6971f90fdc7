"""The audit from end to end: names and headers first, then every byte."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from app.core.audit.accounting import Accountant, Ledger
from app.core.audit.errors_by_module import layer_errors, module_errors, overall_error
from app.core.audit.findings import Findings
from app.core.audit.model_config import check_model_config
from app.core.audit.modules import QuantizedModule, check_modules, read_quantization_config
from app.core.audit.namespace import infer_naming
from app.core.audit.peers import check_peers
from app.core.audit.promise import Promise, check_additions_promised, check_promise
from app.core.audit.quantized import Result, check_module
from app.core.audit.report import AuditReport, WiderLimits
from app.core.audit.shards import check_shards
from app.core.audit.side_files import SideFiles
from app.core.audit.smoothing import Smoothing, read_smoothing
from app.core.audit.untouched import check_additions, compare_copy, compare_smoothed
from app.core.dtypes import FLOAT_DTYPES
from app.core.errors import QuantkilnError
from app.core.model.anatomy import dissect
from app.core.model.contents import Contents
from app.core.model.folder import read_folder
from app.core.model.weights import Weights

Progress = Callable[[int, int], None]
"""Called with the tensors and modules done, and their total."""


def audit(
    checkpoint: Path,
    source: Path,
    *,
    wrapper: Path | None = None,
    promise: Promise | None = None,
    progress: Progress = lambda done, total: None,
) -> AuditReport:
    """Whatever is wrong with the folders is a finding. With a `promise`, the libraries' harmless habits are errors."""
    started = time.monotonic()
    findings = Findings(strict=promise is not None)
    report = AuditReport(passed=False, findings=[])
    try:
        with ExitStack() as stack:
            original = _open(source, "unreadable_source", stack, findings)
            lender = _open(wrapper, "unreadable_source", stack, findings) if wrapper else None
            saved = _open(checkpoint, "unreadable_checkpoint", stack, findings)
            if saved and original and (lender or not wrapper):
                _audit(saved, original, lender, promise, progress, findings, report)
    except OSError as error:
        findings.add("unreadable_checkpoint", f"{error.filename or checkpoint} cannot be read: {error.strerror}.")
    report.findings = findings.collect()
    report.passed = all(finding.severity != "error" for finding in report.findings)
    report.seconds = round(time.monotonic() - started, 2)
    return report


def _open(folder: Path, code: str, stack: ExitStack, findings: Findings) -> Weights | None:
    try:
        files = read_folder(folder)
    except QuantkilnError as error:
        findings.add(code, f"In {folder}: {error.problem.message}")
        return None
    if code == "unreadable_source" and files.config.get("quantization_config"):
        findings.add(code, f"{folder} is itself quantized.")
        return None
    return stack.enter_context(Weights(folder, files))


def _audit(
    checkpoint: Weights,
    source: Weights,
    wrapper: Weights | None,
    promise: Promise | None,
    progress: Progress,
    findings: Findings,
    report: AuditReport,
) -> None:
    report.source_bytes, report.checkpoint_bytes = source.files.tensor_bytes, checkpoint.files.tensor_bytes
    check_shards(checkpoint.folder, checkpoint.files, findings)
    config = read_quantization_config(checkpoint, findings)
    if config is None:
        return
    saved = dissect(checkpoint.files)
    naming = infer_naming(dissect(source.files), saved, findings, lent=wrapper is not None)
    contents = Contents(naming, wrapper=dissect(wrapper.files) if wrapper else None)
    check_model_config(contents, saved, findings)
    side_files = SideFiles(checkpoint.folder, checkpoint.files, findings)
    side_files.check(contents, source.folder, wrapper.folder if wrapper else None)
    ledger = Accountant(naming, saved, contents.wrapper, findings).account(config.has_cache_scales)
    packed = _with_float_source(check_modules(ledger, config, findings), source, findings)
    smoothing = read_smoothing(checkpoint, naming.source, findings) if config.is_smoothed else Smoothing()
    if promise:
        packed = check_promise(promise, ledger, packed, naming, report.checkpoint_bytes, findings)
        check_additions_promised(promise, smoothing, config.has_cache_scales, findings)

    check_additions(ledger, checkpoint, findings)
    results = _read_everything(ledger, packed, smoothing, checkpoint, source, wrapper, progress, findings)
    check_peers(results, findings)

    solved = (result for result in results if result.packed.scheme.integer and not result.recipe.rounds)
    rounded = {result.packed.module.source.name for result in solved if result.rounded}
    report.rounded_to_nearest = sorted(rounded.union(promise.rounded_to_nearest if promise else ()))
    for name in report.rounded_to_nearest:
        findings.add_tensor("rounded_to_nearest", "Modules were plainly rounded, with no error compensation", name)
    report.formats = sorted({str(scheme) for scheme in {item.scheme for item in packed}})
    report.namespace = naming.namespace.value
    report.quantized_modules = sum(bool(module.parts) for module in ledger.modules)
    report.untouched_tensors = len({copy.name for copy in (*ledger.copies, *ledger.lent)})
    report.smoothed_sites = len(smoothing.factors)
    report.error = overall_error(results)
    report.layers = layer_errors(results)
    report.module_errors = module_errors(results)
    if moved := [result.recipe for result in results if result.recipe.options]:
        shifted = sum(applied.alpha > 0 for applied in moved)
        options = dict.fromkeys(option for item in packed for option in item.recipe.options)
        report.wider_limits = WiderLimits(
            recipe=list(options), clipped_modules=len(moved) - shifted, shifted_modules=shifted
        )


def _with_float_source(packed: list[QuantizedModule], source: Weights, findings: Findings) -> list[QuantizedModule]:
    usable = []
    for item in packed:
        name = item.module.source.tensor
        if source.tensors[name].dtype in FLOAT_DTYPES:
            usable.append(item)
        else:
            findings.add_tensor("unreadable_source", "The source's weights are not 16- or 32-bit floats", name)
    return usable


def _read_everything(
    ledger: Ledger,
    packed: list[QuantizedModule],
    smoothing: Smoothing,
    checkpoint: Weights,
    source: Weights,
    wrapper: Weights | None,
    progress: Progress,
    findings: Findings,
) -> list[Result]:
    # One thread: NumPy's calls on cache-sized blocks are too short to gain from more.
    copies = [(copy, source) for copy in ledger.copies] + [(copy, wrapper) for copy in ledger.lent if wrapper]
    total = len(copies) + len(packed)
    for done, (copy, origin) in enumerate(copies, 1):
        if copy.module in smoothing.rescalings:
            compare_smoothed(copy, smoothing, checkpoint, origin, findings)
        else:
            compare_copy(copy, checkpoint, origin, findings)
        progress(done, total)
    results = []
    for done, item in enumerate(packed, len(copies) + 1):
        results.append(check_module(item, smoothing, checkpoint, source, findings))
        progress(done, total)
    return results
