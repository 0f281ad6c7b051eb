"""Quantized weights, for any plugin: formats and algorithms make them, and layers hold them."""
