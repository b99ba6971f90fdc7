"""A spec for every scheme, and for every way of combining them. Several suites run through these."""

FP8_ATTENTION = {"match": ["self_attn"], "method": "fp8"}

RECIPES = {
    "gptq": {"method": "gptq"},
    "int8-weights": {"method": {"type": "gptq", "bits": 8, "format": "compressed-tensors"}},
    "asymmetric": {"method": {"type": "gptq", "symmetric": False}},
    "awq": {"method": "awq"},
    "nvfp4": {"method": "nvfp4"},
    "nvfp4-weights": {"method": {"type": "nvfp4", "activations": False}},
    "nvfp4-gptq": {"method": {"type": "nvfp4", "algorithm": "gptq"}},
    "mxfp4": {"method": "mxfp4"},
    "mxfp4-rtn": {"method": {"type": "mxfp4", "algorithm": "rtn"}},
    "fp8": {"method": "fp8"},
    "fp8-block": {"method": {"type": "fp8", "granularity": "block"}},
    "int8": {"method": "int8"},
    "mixed": {"method": "nvfp4", "rules": [FP8_ATTENTION, {"match": ["lm_head"], "method": "fp8"}], "kv_cache": "fp8"},
    "mixed-solved": {
        "method": "gptq",
        "rules": [
            FP8_ATTENTION,
            {"match": ["layers.0.mlp"], "method": "int8"},
            {"match": ["lm_head"], "method": "awq"},
        ],
        "kv_cache": "fp8",
    },
}
