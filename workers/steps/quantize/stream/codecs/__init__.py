"""The tensor side of each scheme. A codec's file has the name of its scheme's file, and names its own `CODEC`."""

from importlib import import_module

import torch

from app.core.schemes import Scheme
from workers.steps.quantize.stream.codecs.codec import Codec


def codec_for(scheme: Scheme, model_dtype: torch.dtype) -> Codec:
    # Only the codecs in use are imported, since some of them need libraries that are slow to load.
    file = type(scheme).__module__.rpartition(".")[2]
    codec: type[Codec] = import_module(f"{__name__}.{file}").CODEC
    return codec(scheme, model_dtype)
