"""What comes before a GEMM: RMSNorm, SiLU-and-multiply, and quantizing activations."""
