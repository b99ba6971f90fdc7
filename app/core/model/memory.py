"""The memory that quantizing takes. The plan estimates it from these, and the quantizer sizes its batches by them."""

from collections import Counter

from app.core.assignment import Assignment
from app.core.model.anatomy import Anatomy, Role
from app.core.model.contents import Contents
from app.core.model.dimensions import Dimensions


def activation_copies(assignment: Assignment) -> int:
    """How many times the calibration set's hidden states are held.

    Each layer's inputs always are. Hessians add the attention's outputs, and QEP keeps both for the original too.
    """
    if not assignment.needs_calibration:
        return 0
    algorithms = [treatment.algorithm for treatment in assignment.treatments]
    if any(algorithm.qep_alpha for algorithm in algorithms):
        return 4
    return 2 if any(algorithm.needs_hessian for algorithm in algorithms) else 1


def working_set(contents: Contents) -> int:
    """The bytes on the device whatever the batch size: embeddings, one layer, its Hessians and the solver's copies."""
    source = contents.source
    tensors = source.files.tensors
    embeddings = sum(tensors[name].nbytes for name in source.tensors_of(Role.EMBEDDINGS))
    # The head is far larger than any matrix of a layer, and rounding it takes two float32 copies.
    rounding = 8 * max((item.elements for item in contents.quantized if item.role is Role.LM_HEAD), default=0)
    total = embeddings + 2 * largest_layer_bytes(source) + rounding
    if solved := [item for item in contents.quantized if contents.treatments[item.name].algorithm.learns_from_data]:
        hessians: Counter[int | None] = Counter()
        for linear in solved:
            hessians[linear.layer] += 4 * linear.columns**2
        total += max(hessians.values()) + max(12 * (item.columns**2 + item.elements) for item in solved)
    return total


def activation_bytes_per_token(source: Anatomy, dimensions: Dimensions) -> int:
    """The peak of a layer's forward pass, with the float32 copies that Hessians and observers take."""
    in_layers = (linear for linear in source.linears if linear.layer is not None)
    widest = max((max(linear.rows, linear.columns) for linear in in_layers), default=0)
    routed = 12 * dimensions.experts_per_token * dimensions.hidden
    attention = max((kind.working_bytes for kind in dimensions.attention), default=0)
    return 20 * widest + 24 * dimensions.hidden + routed + attention


def largest_layer_bytes(source: Anatomy) -> int:
    layers: Counter[int] = Counter()
    for linear in source.linears:
        if linear.layer is not None:
            layers[linear.layer] += 2 * linear.elements
    return max(layers.values(), default=0)
