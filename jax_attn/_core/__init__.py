"""Derivative rules, primitives, one device's pass, and the choice of implementation."""

from jax_attn._core import autodiff  # noqa: F401  It gives the primitive its derivative rule.
