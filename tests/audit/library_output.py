"""What the two libraries' own `save()` writes, with their own dequantized weights beside it.

Run as a program it builds every case, since both libraries keep process-wide state that must stay out of pytest.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support import tiny_models

ROOT = Path(__file__).parents[2]
_VERSION = hashlib.sha256(Path(__file__).read_bytes() + tiny_models.CACHE.name.encode()).hexdigest()[:12]
CACHE = ROOT / ".tools" / "library-output" / _VERSION
LEFT_ALONE = ["lm_head", "re:.*visual.*", r"re:.*\.gate$", "re:.*shared_expert_gate$", "re:.*in_proj_[ab]$"]

# name: (model type, fused experts, options)
GPTQMODEL = {
    "gptq": ("llama", False, {}),
    "gptq-vlm": ("qwen3_5", False, {"dynamic": {"-:.*attn.*": {}}}),
    "gptq-tied-8bit": ("qwen3", False, {"bits": 8, "group_size": 32}),
    "gptq-asymmetric-desc-act": ("llama", False, {"sym": False, "desc_act": True, "act_group_aware": False}),
    "gptq-3bit": ("llama", False, {"bits": 3}),
    "gptq-moe": ("qwen3_moe", False, {}),
    "gptq-fused-moe": ("qwen3_moe", True, {}),
}
LLMCOMPRESSOR = {
    "w4a16-tied": ("qwen3", False, {"scheme": "W4A16", "gptq": True}),
    "w4a16-vlm": ("qwen3_5", False, {"scheme": "W4A16"}),
    "w4a16-vlm-mtp": ("qwen3_5", False, {"scheme": "W4A16", "declare_mtp": True}),
    "w4a16-asymmetric": ("llama", False, {"scheme": "W4A16_ASYM"}),
    "w4a16-granite": ("granitemoe", False, {"scheme": "W4A16"}),
    "w8a16-mixtral": ("mixtral", False, {"scheme": "W8A16"}),
    "nvfp4-moe": ("cohere2_moe", False, {"scheme": "NVFP4"}),
    "nvfp4-fused-moe": ("cohere2_moe", True, {"scheme": "NVFP4"}),
    "nvfp4-deltanet": ("qwen3_5_moe", False, {"scheme": "NVFP4A16", "declare_mtp": True}),
    "nvfp4a16": ("llama", False, {"scheme": "NVFP4A16"}),
    "w8a8": ("llama", False, {"scheme": "W8A8"}),
    "fp8": ("llama", False, {"scheme": "FP8"}),
    "fp8-block": ("llama", False, {"scheme": "FP8_BLOCK"}),
}
CASES = GPTQMODEL | LLMCOMPRESSOR


def library_output(name):
    """The checkpoint, its source, and a NumPy archive of one module as the library itself decodes it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not (CACHE / name).exists():
            environment = os.environ | {
                "PYTHONPATH": str(ROOT),
                "OMP_NUM_THREADS": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "GPTQMODEL_CPU_WORKERS": "2",
            }
            names = GPTQMODEL if name in GPTQMODEL else LLMCOMPRESSOR
            for case in names:  # Here: GPTQModel patches transformers' experts, and they would not be saved fused.
                _source(case)
            command = [sys.executable, "-m", "tests.audit.library_output", *names]
            subprocess.run(command, cwd=CACHE, env=environment, check=True)
    return CACHE / name, _source(name), CACHE / f"{name}.npz"


def _source(name):
    model_type, fused, options = CASES[name]
    source = tiny_models.tiny_model(model_type, fused)
    if not options.get("declare_mtp"):
        return source
    # llm-compressor carries MTP tensors over only when the config declares them.
    declared = CACHE / f"{name}.source"
    if not declared.exists():
        config = json.loads((source / "config.json").read_text())
        config["text_config"]["mtp_num_hidden_layers"] = 1
        (tiny_models.copy_of(source, declared) / "config.json").write_text(json.dumps(config))
    return declared


def _samples():
    import torch

    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(16, tiny_models.VOCABULARY, (8, 128), generator=generator).tolist()
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]


def _gptqmodel(source, target, options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    defaults = {"bits": 4, "group_size": 128, "device": "cpu", "offload_to_disk": False}
    model = GPTQModel.load(str(source), QuantizeConfig(**defaults | options))
    model.quantize(_samples(), batch_size=8, backend=BACKEND.TORCH)
    name, module = next(item for item in model.model.named_modules() if hasattr(item[1], "qweight"))
    model.save(str(target))
    convert_gptq_v1_to_v2_format_module(module, module.bits, module.pack_dtype)  # As its loader does.
    module.post_init()
    return {name: module.dequantize_weight().T.float().numpy()}


def _llmcompressor(source, target, options):
    import datasets
    import transformers
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    composite = "text_config" in (source / "config.json").read_text()
    auto_class = transformers.AutoModelForImageTextToText if composite else transformers.AutoModelForCausalLM
    with load_quantizable_moe(auto_class):
        model = auto_class.from_pretrained(source, dtype="auto")
    processor = (transformers.AutoProcessor if composite else transformers.AutoTokenizer).from_pretrained(source)
    modifier = GPTQModifier if options.get("gptq") else QuantizationModifier
    recipe = modifier(targets="Linear", scheme=options["scheme"], ignore=[*LEFT_ALONE, "re:.*router.*"])
    calibrated = options.get("gptq") or options["scheme"] in ("NVFP4", "FP8")
    data = {"dataset": datasets.Dataset.from_list(_samples()), "num_calibration_samples": 8} if calibrated else {}
    oneshot(model=model, processor=processor, recipe=recipe, **data)
    name, module = next(item for item in model.named_modules() if hasattr(item[1], "weight_scale"))
    weight = fake_quantize(
        module.weight,
        module.weight_scale,
        getattr(module, "weight_zero_point", None),
        module.quantization_scheme.weights,
        global_scale=getattr(module, "weight_global_scale", None),
    )
    model.save_pretrained(target, save_compressed=True)
    processor.save_pretrained(target)
    return {name: weight.detach().float().numpy()}


def _build(name):
    import numpy as np

    options = CASES[name][2]
    partial = CACHE / f"{name}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    quantize = _gptqmodel if name in GPTQMODEL else _llmcompressor
    np.savez(CACHE / f"{name}.npz", **quantize(_source(name), partial, options))
    partial.rename(CACHE / name)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        if not (CACHE / case).exists():
            _build(case)
    os._exit(0)  # GPTQModel leaves threads behind.
