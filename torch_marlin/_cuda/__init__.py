"""The ops on CUDA devices: compiling, choosing and launching the kernels of `csrc`."""
