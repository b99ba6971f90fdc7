from workers.runtime.main import main
from workers.steps.catalog import steps_of

main(steps_of)
