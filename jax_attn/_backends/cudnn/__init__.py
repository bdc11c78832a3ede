"""NVIDIA's fused attention, as one more implementation of the forward and the backward pass."""
