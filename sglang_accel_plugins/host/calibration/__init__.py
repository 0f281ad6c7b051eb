"""Measure the inputs of a plugin's layers on a text, before the engine serves."""
