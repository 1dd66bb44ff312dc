"""The steps that run a model's own code."""
