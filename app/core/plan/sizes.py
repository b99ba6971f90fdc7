"""Bytes on disk and in memory, from shapes."""

from collections import Counter

from app.core.model.anatomy import Anatomy, Linear, Role
from app.core.model.contents import Contents
from app.core.model.dimensions import Dimensions
from app.core.plan.draft import Draft
from app.core.plan.types import Estimate
from app.core.spec import Gptq, Nvfp4

GIB = 2**30
_PROCESS_RAM = 2 * GIB  # Python, torch and a quantizer, before any model.
_CUDA_CONTEXT = GIB


def output_bytes(draft: Draft) -> int:
    """Of the tensors alone, as `metadata.total_size` counts them."""
    return packed_bytes(draft) + sum(item.tensor.nbytes for item in draft.contents.carried.values())


def packed_bytes(draft: Draft) -> int:
    return sum(_packed_module_bytes(draft, linear) for linear in draft.quantized)


def estimate(draft: Draft, downloaded_bytes: int, serve_bytes: int) -> Estimate:
    calibration = draft.spec.calibration
    one_copy = 2 * calibration.samples * calibration.max_length * draft.dimensions.hidden
    activations = max(activation_copies(draft.method), 2) * one_copy
    output, packed = output_bytes(draft), packed_bytes(draft)
    # llm-compressor holds the whole model; the others read layers as they reach them.
    resident = draft.source.files.tensor_bytes if draft.backend == "llmcompressor" else 3 * _largest_layer(draft.source)
    # GPTQModel saves a whole checkpoint, and offloads the packed modules before that.
    scratch = output + packed if draft.backend == "gptqmodel" else packed
    if draft.backend != "stream" and draft.source.needs_unfusing:
        scratch += draft.source.files.tensor_bytes
    one_sample = activation_bytes_per_token(draft.source, draft.dimensions) * calibration.max_length
    return Estimate(
        output_bytes=output,
        vram_bytes=_CUDA_CONTEXT + working_set(draft.contents, draft.method) + one_sample,
        ram_bytes=_PROCESS_RAM + resident + activations + (0 if draft.backend == "stream" else packed),
        disk_bytes=downloaded_bytes + scratch + output,
        serve_bytes=serve_bytes,
    )


def activation_copies(method: Gptq | Nvfp4) -> int:
    """Of the whole calibration set: a layer's inputs; for GPTQ its attention's outputs; for QEP both twice."""
    return (4 if method.qep else 2) if isinstance(method, Gptq) else 1


def working_set(contents: Contents, method: Gptq | Nvfp4) -> int:
    """On the device whatever the batch size: embeddings, one layer, its Hessians and the solver's copies."""
    source = contents.source
    tensors = source.files.tensors
    embeddings = sum(tensors[name].nbytes for name in source.tensors_of(Role.EMBEDDINGS))
    total = embeddings + 2 * _largest_layer(source)
    if isinstance(method, Gptq) and contents.quantized:
        hessians: Counter[int | None] = Counter()
        for linear in contents.quantized:
            hessians[linear.layer] += 4 * linear.columns**2
        total += max(hessians.values()) + max(12 * (item.columns**2 + item.elements) for item in contents.quantized)
    return total


def activation_bytes_per_token(source: Anatomy, dimensions: Dimensions) -> int:
    """The peak of a layer's forward pass, with the float32 copies that Hessians and observers take."""
    in_layers = (linear for linear in source.linears if linear.layer is not None)
    widest = max((max(linear.rows, linear.columns) for linear in in_layers), default=0)
    routed = 12 * dimensions.experts_per_token * dimensions.hidden
    return 20 * widest + 24 * dimensions.hidden + routed + dimensions.deltanet_state // 2


def _largest_layer(source: Anatomy) -> int:
    layers: Counter[int] = Counter()
    for linear in source.linears:
        if linear.layer is not None:
            layers[linear.layer] += 2 * linear.elements
    return max(layers.values(), default=0)


def _packed_module_bytes(draft: Draft, linear: Linear) -> int:
    groups = linear.rows * -(-linear.columns // draft.group_size)
    if not isinstance(draft.method, Gptq):
        return linear.elements // 2 + groups + 8  # FP8 scales, and two global ones in float32.
    weights_and_scales = linear.elements * draft.method.bits // 8 + 2 * groups
    if draft.weight_format == "gptq":
        return weights_and_scales + groups * draft.method.bits // 8 + 4 * linear.columns  # qzeros and g_idx.
    wide_scales = draft.source.files.tensors[linear.tensor].dtype == "F32"  # They take the model's dtype.
    return weights_and_scales + 2 * groups * wide_scales + 16  # weight_shape.
