"""Block drafters as their checkpoints hold them."""
