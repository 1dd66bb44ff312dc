"""The quantized products."""
