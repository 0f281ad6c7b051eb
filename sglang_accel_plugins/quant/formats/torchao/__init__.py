"""The checkpoints that transformers writes with torchao."""
