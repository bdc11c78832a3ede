"""From `score_mod` and `mask_mod` to a program for the kernel, and operands that XLA computes beforehand."""
