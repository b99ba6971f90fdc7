"""Random weights at the true widths of two reference builds, at any depth."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

FULL_DEPTH = {"dense": 32, "moe": 49}


def config_of(shape: str, layers: int) -> Any:
    """The vocabulary shrinks with the depth, so that embeddings are the same share of the work as at full size."""
    if shape == "dense":  # Qwen3.5-9B's language model.
        kinds = ["full_attention" if number % 4 == 0 else "linear_attention" for number in range(1, layers + 1)]
        return transformers.AutoConfig.for_model(
            "qwen3_5_text", architectures=["Qwen3_5ForCausalLM"], num_hidden_layers=layers,
            vocab_size=248_320 * layers // 32, hidden_size=4096, intermediate_size=12_288, num_attention_heads=16,
            num_key_value_heads=4, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32,
            layer_types=[*kinds[:-1], "full_attention"], tie_word_embeddings=False, dtype="bfloat16",
        )  # fmt: skip
    return transformers.AutoConfig.for_model(  # BLS-Mini-Code-1.0.
        "cohere2_moe", architectures=["Cohere2MoeForCausalLM"], num_hidden_layers=layers,
        vocab_size=262_144 * layers // 49, hidden_size=2048, intermediate_size=768, num_attention_heads=32,
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, first_k_dense_replace=1,
        prefix_dense_intermediate_size=3072, expert_selection_fn="sigmoid", norm_topk_prob=False, rms_norm_eps=1e-6,
        bos_token_id=0, eos_token_id=1, pad_token_id=0, dtype="bfloat16",
    )  # fmt: skip


def write_model(config: Any, folder: Path) -> Path:
    """One shard for each layer, with experts stored one by one."""
    folder.mkdir(parents=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, parameter in model.named_parameters():
        shard = f"model-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors"
        shards.setdefault(shard, {}).update(_stored_shapes(name, parameter.shape))

    def write(shard: str) -> None:
        zero_centred_norms = config.model_type.startswith("qwen3_5")
        tensors = {name: _random(name, shape, zero_centred_norms) for name, shape in shards[shard].items()}
        save_file(tensors, folder / shard, metadata={"format": "pt"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, shards))
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.save_pretrained(folder)
    _write_tokenizer(folder)
    return folder


def _stored_shapes(name: str, shape: torch.Size) -> dict[str, torch.Size]:
    block, _, projection = name.rpartition(".")
    if not block.endswith(".experts"):
        return {name: shape}
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    each = torch.Size((shape[1] // len(parts), shape[2]))
    return {f"{block}.{index}.{part}.weight": each for index in range(shape[0]) for part in parts}


def _random(name: str, shape: torch.Size, zero_centred_norms: bool) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_gain = "norm" in name and (not zero_centred_norms or "linear_attn" in name)
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(float(is_gain), 0.02).cpu()


def _write_tokenizer(folder: Path) -> None:
    """GPTQModel wants one even for token ids."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1, "<unk>": 2}, "<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(
        folder
    )
