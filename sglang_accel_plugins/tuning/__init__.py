"""Choosing a kernel for each shape and number of tokens, and keeping the choice."""
