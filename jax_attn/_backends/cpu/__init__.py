"""The `cpu` implementation, whose kernels are in csrc/cpu."""
