# For a machine with no NVIDIA GPU. The makers' vLLM needs one, so jobs are verified in transformers, and say so.
services:
  quantize:
    deploy: !reset null
  verify:
    deploy: !reset null
    environment:
      QUANTKILN_VLLM: none
