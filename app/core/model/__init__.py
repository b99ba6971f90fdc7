"""What a model is, read from its config and safetensors headers."""
