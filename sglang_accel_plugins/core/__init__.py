"""Finding and selecting plugins, what they took, and the report."""
