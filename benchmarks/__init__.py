"""Comparisons with NetKet and other packages. `python -m benchmarks` runs those for a CPU."""

import os

# Several processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
