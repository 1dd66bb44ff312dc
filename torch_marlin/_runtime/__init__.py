"""Compiles, caches, loads and launches kernels. It knows none of them."""
