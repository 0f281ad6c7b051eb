"""Sequence parallelism, for a plugin that overlaps communication with GEMMs."""
