"""The ops on the CPU. Each takes the outputs that `meta` allocated, then the op's arguments."""
