"""A checkpoint's way through SGLang's loader to the plugins, at start-up and in updates."""
