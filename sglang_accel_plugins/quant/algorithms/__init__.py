"""Quantizers: 16-bit weights in, quantized matrices out."""
