"""A model and an example batch, from a name, a config or a factory."""
