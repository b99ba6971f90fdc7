"""Run a quantizer over the calibration tokens, leaving packed modules in the workspace."""
