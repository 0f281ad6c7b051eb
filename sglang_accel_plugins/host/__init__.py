"""The only code that imports SGLang. Importing this package itself loads nothing of it."""
