"""Bytes on disk and in memory, from shapes."""

from app.core.model import memory
from app.core.model.anatomy import Linear
from app.core.plan.draft import Draft
from app.core.plan.types import Estimate

GIB = 2**30
_PROCESS_RAM = 2 * GIB  # Python, torch and a quantizer take this much before they hold any model.
_CUDA_CONTEXT = GIB


def output_bytes(draft: Draft) -> int:
    """The bytes of the checkpoint's tensors, without headers or side files, as `metadata.total_size` counts them."""
    contents, tensors = draft.contents, draft.source.files.tensors
    copied = sum(item.tensor.nbytes for item in contents.carried.values())
    return (
        packed_bytes(draft, draft.quantized)
        + copied
        + sum(tensors[name].nbytes for name in contents.rewritten)
        + 4 * len(contents.added)
    )


def packed_bytes(draft: Draft, modules: list[Linear]) -> int:
    tensors, treatments = draft.source.files.tensors, draft.contents.treatments
    return sum(
        treatments[linear.name].scheme.stored_bytes(linear.rows, linear.columns, tensors[linear.tensor].dtype)
        for linear in modules
    )


def estimate(draft: Draft, downloaded_bytes: int, serve_bytes: int) -> Estimate:
    calibration, source = draft.spec.calibration, draft.source
    one_copy = 2 * calibration.samples * calibration.max_length * draft.dimensions.hidden
    copies = memory.activation_copies(draft.contents.assignment)
    activations = max(copies, 2) * one_copy if copies else 0
    output, packed = output_bytes(draft), packed_bytes(draft, draft.quantized)
    # llm-compressor holds the whole model; the others read layers as they reach them.
    resident = source.files.tensor_bytes if draft.backend == "llmcompressor" else 3 * memory.largest_layer_bytes(source)
    # GPTQModel saves a whole checkpoint, and offloads the packed modules before that.
    scratch = output + packed if draft.backend == "gptqmodel" else packed
    if draft.backend != "stream" and source.needs_unfusing:
        scratch += source.files.tensor_bytes
    one_sample = memory.activation_bytes_per_token(source, draft.dimensions) * calibration.max_length * bool(copies)
    return Estimate(
        output_bytes=output,
        vram_bytes=_CUDA_CONTEXT + memory.working_set(draft.contents) + one_sample,
        ram_bytes=_PROCESS_RAM + resident + activations + (0 if draft.backend == "stream" else packed),
        disk_bytes=downloaded_bytes + scratch + output,
        serve_bytes=serve_bytes,
    )
