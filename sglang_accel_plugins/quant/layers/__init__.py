"""Linear layers that hold quantized matrices, and call the operators."""
