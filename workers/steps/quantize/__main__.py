from workers.steps.context import run_step
from workers.steps.quantize.step import quantize

run_step(quantize)
