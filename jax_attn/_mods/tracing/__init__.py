"""Splits a `score_mod` or `mask_mod` into a program for the kernel, and hoisted operands that XLA computes."""
