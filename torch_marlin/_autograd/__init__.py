"""Gradients through frozen weights: to the activations, the routing weights and the router's logits."""
