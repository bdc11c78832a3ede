"""Fused attention for JAX and Flax, on CUDA and CPU."""
