"""A worker: it claims stages and runs their steps as supervised processes. It never imports a tensor library."""
