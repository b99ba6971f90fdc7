# What `make demo` runs: small enough for two CPU cores. A build to ship wants the default 256 samples or more.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: {type: gptq, bits: 4, group_size: 64} # 128 does not divide this model's width of 576.
calibration: {dataset: "builtin:python", samples: 16, max_length: 256}
verify: {samples: 8, max_length: 256}
benchmark: {concurrency: [1, 4], output_tokens: [32]}
