"""ModelOpt's FP8 checkpoints."""
