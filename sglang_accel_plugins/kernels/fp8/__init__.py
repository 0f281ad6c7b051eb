"""Products with FP8 (e4m3) weights, and the steps that quantize their input."""
