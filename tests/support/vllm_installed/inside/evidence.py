"""Compare a loaded model with its checkpoint, without trusting the loader's own account of what it did."""

import contextlib
import re

import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.attention import Attention

_MARK = 0xA5
_LAYER = re.compile(r"\b(?:layers|blocks)\.(\d+)\.")
_QUANTIZED_PART = re.compile(r"(?:global_scale|weight_scale|zero_point|scales|qzeros|[kv]_scale)$")


@contextlib.contextmanager
def watching(model):
    """Marks every parameter. The list that it yields ends up naming those with a row that still bears the mark."""
    # Attention's own parameters have defaults, and are reported as `kv_scales`.
    parameters = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.numel() and not isinstance(model.get_submodule(name.rpartition(".")[0]), Attention)
    }
    initial = {name: _rows(parameter).clone() for name, parameter in parameters.items()}
    for parameter in parameters.values():
        _rows(parameter).fill_(_MARK)
    unfilled = []
    yield unfilled
    for name, parameter in parameters.items():
        rows = _rows(parameter)
        if (marked := (rows == _MARK).all(-1)).any():
            rows[marked] = initial[name][marked]
            unfilled.append(name)


def _rows(parameter):
    """A view of the bytes, in pieces long enough that real values are most unlikely to look like the mark."""
    data = parameter.data
    by_element = data.element_size() >= 4 or data.dim() == 0
    return data.view(-1, 1 if by_element else data.shape[-1]).view(torch.uint8)


def unplaced(model, folder):
    """Fusing and stacking keep a tensor in one piece, so its bytes are sought in the parameters of its layer."""
    stored = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        layouts = [parameter.data, parameter.data.mT] if parameter.dim() > 1 else [parameter.data]
        stored.setdefault(_place(name), []).extend((parameter.dtype, _bytes(layout)) for layout in layouts)
    missing = []
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            # The parts of a fused layer overwrite each other's shape, which vLLM never reads.
            if not name.endswith(".weight_shape") and not _is_among(tensor, stored.get(_place(name), [])):
                missing.append(name)
    return sorted(missing)


def _place(name):
    """Scales are few and may repeat, so they must be found in a parameter of their own kind."""
    return tuple(_LAYER.findall(name)), tuple(_QUANTIZED_PART.findall(name))


def _is_among(tensor, stored):
    layouts = [tensor, tensor.mT] if tensor.dim() > 1 else [tensor]
    for dtype in {dtype for dtype, _ in stored}:
        # Floats of 16 bits or more may be cast to the model's dtype. Anything else must arrive as it is.
        if dtype == tensor.dtype or all(kind.is_floating_point and kind.itemsize > 1 for kind in (dtype, tensor.dtype)):
            sought = [_bytes(layout.to(dtype)) for layout in layouts]
            if any(piece in data for piece in sought for kind, data in stored if kind == dtype):
                return True
    return False


def _bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()
