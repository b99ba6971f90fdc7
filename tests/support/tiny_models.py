"""Small random models of the real architectures, built once and kept between runs."""

import functools
import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

CACHE = (
    Path(__file__).parents[2] / ".tools" / "tiny-models" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
)
VOCABULARY = 1024
SPECIAL_TOKENS = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>",
    "<|video_pad|>", "<think>", "</think>", "<tool_call>", "</tool_call>",
]  # fmt: skip
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

DENSE = {
    "vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 2048,
    "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
QWEN3_5 = DENSE | {
    "head_dim": 128, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
        "mrope_interleaved": True, "mrope_section": [6, 5, 5],
    },
}  # fmt: skip
QWEN3_5_MOE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | EXPERTS
QWEN3_5_MOE["shared_expert_intermediate_size"] = 128
QWEN3_5_WRAPPER = {
    "vision_config": {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 256},
    "vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6,
    "tie_word_embeddings": False,
}  # fmt: skip
CONFIGS = {
    "llama": DENSE,
    "mistral": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE | {"tie_word_embeddings": True},
    "gemma2": DENSE | {"tie_word_embeddings": True},
    "gemma3_text": DENSE | {"tie_word_embeddings": True},
    "phi3": DENSE,
    "mixtral": DENSE | LOCAL_EXPERTS,
    "granitemoe": DENSE | LOCAL_EXPERTS,
    "qwen2_moe": DENSE | EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": DENSE | EXPERTS,
    "cohere2_moe": DENSE | {
        "intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2, "first_k_dense_replace": 1,
        "prefix_dense_intermediate_size": 512, "expert_selection_fn": "sigmoid", "norm_topk_prob": False,
        "logit_scale": 1.0, "rms_norm_eps": 1e-6, "num_hidden_layers": 3, "tie_word_embeddings": True,
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5": QWEN3_5_WRAPPER | {"text_config": QWEN3_5},
    "qwen3_5_moe": QWEN3_5_WRAPPER | {"text_config": QWEN3_5_MOE},
}  # fmt: skip


def tiny_model(model_type, fused_experts=False):
    """The folder of a two- or three-layer model with a tokenizer. Copy it before changing it."""
    folder = CACHE / (model_type + "-fused" * fused_experts)
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not folder.exists():
            staging = Path(tempfile.mkdtemp(dir=CACHE))
            _build(model_type, staging, fused_experts)
            staging.rename(folder)
    return folder


def copy_of(model, destination):
    return Path(shutil.copytree(model, destination))


def _build(model_type, folder, fused_experts):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    composite = "text_config" in CONFIGS[model_type]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(CONFIGS[model_type])))
    torch.manual_seed(0)
    auto_class = transformers.AutoModelForImageTextToText if composite else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)

    tensors = load_file(folder / "model.safetensors")
    if model_type == "qwen3_5_text" or model_type == "qwen3_5_moe_text":
        tensors = {name.replace("model.language_model.", "model."): value for name, value in tensors.items()}
    if model_type != "granitemoe":
        tensors = _with_expert_layout(tensors, model, fused_experts)
    # As in the published checkpoints: A_log is F32, and MTP tensors that transformers never loads ride along.
    tensors |= {name: value.float() for name, value in tensors.items() if name.endswith("A_log")}
    if composite:
        tensors["mtp.fc.weight"] = torch.randn(256, 512).bfloat16()
        tensors["mtp.norm.weight"] = torch.ones(256).bfloat16()
        tensors["mtp.layers.0.mlp.down_proj.weight"] = torch.randn(256, 512).bfloat16()
        _write_processor(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("Random weights, made for tests.\n")


def _with_expert_layout(tensors, model, fused):
    """Store experts as 3-D tensors or one by one, whichever way transformers chose to save them."""
    if fused == any(name.endswith("experts.gate_up_proj") for name in tensors):
        return tensors
    result = {name: value for name, value in tensors.items() if not re.search(r"\.experts\.", name)}
    for name, value in model.state_dict().items():
        block, _, projection = name.rpartition(".")
        if not block.endswith(".experts"):
            continue
        if fused:
            result[name] = value.contiguous()
            continue
        names = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else ["down_proj"]
        for index, expert in enumerate(value):
            for part, weight in zip(names, expert.chunk(len(names)), strict=True):
                result[f"{block}.{index}.{part}.weight"] = weight.clone()
    return result


def _write_processor(folder):
    common = {
        "size": {"longest_edge": 65536, "shortest_edge": 4096}, "patch_size": 16, "temporal_patch_size": 2,
        "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor",
    }  # fmt: skip
    image = common | {"image_processor_type": "Qwen2VLImageProcessorFast"}
    video = common | {"video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))


@functools.cache
def _tokenizer():
    from pydoc_data.topics import topics

    import tokenizers
    import transformers

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(topics.values(), vocab_size=VOCABULARY, special_tokens=SPECIAL_TOKENS, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )
