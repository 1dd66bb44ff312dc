"""Whole models from transformers, which is imported only when one of these functions runs."""
