"""Experts in host memory."""
