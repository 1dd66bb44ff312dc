"""The step that runs on our ops alone, for decoders with plain attention."""
