"""One token through many decoder layers, in one launch."""
