"""GEMMs of 16-bit activations by packed weights of N bits, and their FP8 prefill."""
