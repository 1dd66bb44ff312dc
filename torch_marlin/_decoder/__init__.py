"""A model as typed blocks on the public ops, and its cache in pages. It knows nothing of transformers."""
