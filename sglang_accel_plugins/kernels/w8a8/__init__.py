"""GEMMs by FP8 or int8 weights that have a byte each."""
