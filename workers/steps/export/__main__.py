from workers.steps.context import run_step
from workers.steps.export.checkpoint import export

run_step(export)
