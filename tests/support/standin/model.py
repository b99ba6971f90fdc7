"""A model that can be planned but not run, written without torch."""

import json
import math
import struct


def blank_llama(folder, hidden=256, **config):
    shapes = {"model.embed_tokens.weight": [512, hidden], "model.norm.weight": [hidden]}
    for layer in range(2):
        parts = {f"self_attn.{name}_proj": [hidden, hidden] for name in "qkvo"}
        parts |= {"mlp.gate_proj": [512, hidden], "mlp.up_proj": [512, hidden], "mlp.down_proj": [hidden, 512]}
        parts |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    encoded = json.dumps(header).encode()
    folder.mkdir(parents=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + size)
    defaults = {
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": hidden, "intermediate_size": 512,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 512,
        "max_position_embeddings": 4096, "tie_word_embeddings": True, "dtype": "bfloat16",
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(defaults | config))
    (folder / "tokenizer.json").write_text("{}")
    return folder
