"""The way from a call of `generate` to the engine."""
