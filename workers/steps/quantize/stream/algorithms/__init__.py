"""Ways to choose a module's codes. Each works on any codec, and on stacks of weights, [stack, rows, columns]."""
