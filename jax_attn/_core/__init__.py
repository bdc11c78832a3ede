"""The attention primitive with its rules, its partitioning, and the choice and verification of a kernel."""

from jax_attn._core import autodiff, taylor_mode  # noqa: F401  They register the primitive's derivative rules.
