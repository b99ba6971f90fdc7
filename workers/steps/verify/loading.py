"""Load an unquantized folder in transformers, on whatever this machine has."""

import re
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from app.core.errors import QuantkilnError
from app.core.text import some_of
from workers.steps.context import StepContext

_GPU_SHARE = 0.8  # Of what is free. The rest is for activations and logits.
_RAM_SHARE = 0.6
_VISION = re.compile(r"visual|vision|projector|connector")


def load_model(context: StepContext, folder: Path, images: bool, dtype: str = "auto") -> Any:
    """What does not fit the GPUs goes to RAM, and what does not fit there to disk. `dtype` applies on a GPU."""
    trust = context.spec.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    # AutoModelForCausalLM would silently drop a composite model's vision tower.
    composite = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "vision_config")
    auto_class = transformers.AutoModelForImageTextToText if composite else transformers.AutoModelForCausalLM

    gpus = range(torch.cuda.device_count())
    memory: dict[int | str, int] = {gpu: int(torch.cuda.mem_get_info(gpu)[0] * _GPU_SHARE) for gpu in gpus}
    memory["cpu"] = int(psutil.virtual_memory().available * _RAM_SHARE)
    if not gpus:
        # Most CPUs multiply float32 many times faster than 16-bit floats.
        dtype = "float32" if context.plan.source.parameters * 4 < memory["cpu"] else "bfloat16"
    model, loading = auto_class.from_pretrained(
        folder,
        dtype=dtype,
        device_map="auto",
        max_memory=memory,
        offload_folder=context.folder / "offload",
        trust_remote_code=trust,
        use_safetensors=True,
        output_loading_info=True,
    )
    # transformers fills a missing weight with random numbers, and only warns.
    wanted = (key for key in loading["missing_keys"] if images or not _VISION.search(key))
    if missing := sorted(wanted):
        raise QuantkilnError(
            "weights_not_loaded",
            f"transformers {transformers.__version__} found no tensors for {some_of(missing)}.",
            "Check that the model's tensor names fit its config.json, and that this transformers knows the model.",
        )
    slower = {"cpu", "disk"} if gpus else {"disk"}
    if slower & set(getattr(model, "hf_device_map", {}).values()):
        context.warn("The model does not fit in memory, so part of it is offloaded, and scoring is slow.")
    return model.eval()
