"""Placeholder until the kernels land: the definition stands in for them."""

from jax_attn._xla import backward, describe, forward, refusals

__all__ = ["backward", "describe", "forward", "refusals"]
