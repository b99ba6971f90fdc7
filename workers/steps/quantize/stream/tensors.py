"""Between torch tensors and the bytes of safetensors files."""

import torch

from app.core.model.headers import Tensor
from app.core.model.weights import Weights

Tensors = dict[str, torch.Tensor]

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_tensor(weights: Weights, stored: Tensor) -> torch.Tensor:
    tensor = torch.empty(stored.shape, dtype=TORCH_DTYPES[stored.dtype])
    weights.read_into([(stored, bytes_of(tensor))])
    return tensor


def unstack(modules: list[str], stacks: Tensors) -> Tensors:
    """Host tensors under the modules' names. Each stack is one transfer, rather than one for each of its modules."""
    # A copy that does not block goes to pinned memory.
    on_host = {part: stack.contiguous().to("cpu", non_blocking=True) for part, stack in stacks.items()}
    if any(stack.is_cuda for stack in stacks.values()):
        torch.cuda.synchronize()
    return {f"{name}.{part}": stack[index] for part, stack in on_host.items() for index, name in enumerate(modules)}
