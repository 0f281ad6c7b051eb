"""For any plugin: products that pick their kernel by row count, from plans that were measured."""
