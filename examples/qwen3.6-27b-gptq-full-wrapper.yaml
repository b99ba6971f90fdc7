# The language model alone is quantized, then saved inside the composite class that every vLLM since 0.18 loads.
# After the change that added `save_format` to OneComp. For a quick run, use 128 samples of 512 tokens.
model: Qwen/Qwen3.6-27B
method: {type: gptq, bits: 4, group_size: 128, qep: true}
modules: {text_only: true}
calibration: {dataset: allenai/c4, config: en, samples: 512, max_length: 2048}
save_format: full_wrapper
serve:
  dtype: float16
  enforce_eager: true
  max_model_len: 512
  unified_memory: true # There, vLLM's default memory share gets the process killed.
benchmark: null
