"""Numerics that plugins share. This package knows torch and Triton, and nothing of the host."""
