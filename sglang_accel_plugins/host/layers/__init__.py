"""SGLang's layers, as plugins are offered them and as they then run."""
