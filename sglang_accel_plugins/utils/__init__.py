"""Files, environment variables and package versions. Nothing here knows of plugins."""
