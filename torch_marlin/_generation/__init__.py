"""Generation with a static cache, and the block drafter."""
