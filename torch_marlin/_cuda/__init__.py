"""The ops on CUDA devices. Each kernel has a module, at the same place as its source in `csrc`."""
