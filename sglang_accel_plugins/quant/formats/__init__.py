"""Checkpoint formats: tensors in, quantized matrices out."""
