"""torch operators, and the candidate kernels of each."""
