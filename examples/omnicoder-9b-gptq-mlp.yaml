# A vision-language model with GPTQ on its MLPs only. Attention, the vision tower and MTP stay in BF16.
# After raydelossantos/OmniCoder-9B-GPTQ-Int4, served there on four 12 GB GPUs.
# Its command also has --trust-remote-code. transformers and vLLM now know this class, so that is left off.
model: Tesslate/OmniCoder-9B
method: {type: gptq, bits: 4, group_size: 128}
backend: gptqmodel
modules: {preset: mlp_only}
calibration: {dataset: allenai/c4, config: en, samples: 256, max_length: 2048}
serve:
  dtype: float16 # Faster on Ampere.
  tensor_parallel_size: 4
  gpu_memory_gib: 12
  gpu_memory_utilization: 0.93
  max_model_len: 81920
  enable_prefix_caching: true
benchmark:
  concurrency: [1]
  output_tokens: [256]
  workloads: [short, code, long, reasoning]
