"""An FP8 KV cache. Each attention layer stores one calibrated scale for its keys, and one for its values."""

from typing import Literal

from app.core.schemes.scheme import Support

KvCache = Literal["fp8"]

LABEL = "FP8 KV cache"
PARTS = ("k_scale", "v_scale")  # Each is one float32.
SUPPORT = Support("0.10", runs_from=8.0, native_from=8.0)
CONFIG = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
