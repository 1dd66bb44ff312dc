"""LoRA on the experts. csrc/low_rank/factor.cuh has the scheme."""

# The sizes of csrc/low_rank/few.cuh.
THREADS = 256
COLUMNS = 256
MAX_RANK = 64
REGISTERS = 64  # so that a block fits an SM beside those of a few-token product
