# A 30B mixture of experts in NVFP4 W4A4, with every expert calibrated. The router stays in BF16.
# After sakamakismile/BLS-Mini-Code-1.0-NVFP4, served there on 16 GB GPUs with no peer-to-peer link.
model: CohereLabs/BLS-Mini-Code-1.0
method: {type: nvfp4, algorithm: rtn, calibrate_all_experts: true}
calibration: {dataset: neuralmagic/calibration, config: LLM, samples: 512, max_length: 1024}
serve:
  tensor_parallel_size: 2
  gpu_memory_gib: 16
  max_model_len: 16384
  peer_to_peer: false
benchmark:
  concurrency: [1, 8, 16, 32, 64, 384]
  output_tokens: [256]
  layouts:
    - {tensor_parallel_size: 4}
    - {tensor_parallel_size: 2, data_parallel_size: 2}
evaluate:
  suites: [humaneval_plus, mbpp_plus]
  modes:
    - {name: greedy, temperature: 0, chat_template_kwargs: {reasoning: false}}
    - {name: warm, temperature: 0.4, chat_template_kwargs: {reasoning: false}}
    - {name: reasoning, temperature: 0, max_tokens: 8192, chat_template_kwargs: {reasoning: true}}
