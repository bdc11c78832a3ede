"""Derivative rules, primitives, one device's pass, and the choice of implementation."""

from jax_attn._core import autodiff, taylor_mode  # noqa: F401  They give the primitive its derivative rules.
