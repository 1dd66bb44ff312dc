"""Choosing experts, and sorting routes by expert."""
