"""Gemma 1 to 3."""

from app.core.backends import LIBRARIES
from app.core.families.family import Family

_DEFAULTS: dict[str, object] = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_WITH_WINDOWS = _DEFAULTS | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}
_NORM_READERS = {"input_layernorm": ("self_attn",), "pre_feedforward_layernorm": ("mlp",)}

FAMILIES = (
    Family(
        "Gemma",
        ("gemma",),
        _DEFAULTS | {"num_attention_heads": 16},
        backends=LIBRARIES,
        norm_offset=1,
        cache_scales_since_vllm="0.23",
        head_since_vllm="0.29",
    ),
    Family(
        "Gemma 2",
        ("gemma2",),
        _WITH_WINDOWS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        backends=LIBRARIES,
        full_attention_every=2,
        norm_readers=_NORM_READERS,
        norm_offset=1,
        head_since_vllm=None,
        float16_safe=False,
    ),
    Family(
        "Gemma 3",
        ("gemma3", "gemma3_text"),
        _WITH_WINDOWS | {"max_position_embeddings": 131_072},
        backends=LIBRARIES,
        full_attention_every=6,
        text_architecture="Gemma3ForCausalLM",
        norm_readers=_NORM_READERS,
        norm_offset=1,
        stretches_context=False,
        float16_safe=False,
    ),
)
