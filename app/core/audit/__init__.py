"""Holds a quantized checkpoint against its source. `run.audit` is the entry point and `report` its result."""
