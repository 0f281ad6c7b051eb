"""`sglang-accel compare`."""
