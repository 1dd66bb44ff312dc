"""LoRA on the experts. csrc/low_rank/factor.cuh has the scheme."""
