"""The two ways to run a model's own code, for one that our blocks do not match."""
