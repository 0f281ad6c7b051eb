"""What the CUDA GEMMs for Hopper share. docs/architecture.md describes them."""
