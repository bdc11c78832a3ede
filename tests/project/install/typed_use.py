"""What a user's type checker must infer from the installed package. check.sh gives this file to mypy."""

from typing import assert_type

from jax import Array

import jax_attn


def use(x: Array, flag: bool) -> None:
    assert_type(jax_attn.dot_product_attention(x, x, x, is_causal=True), Array)
    assert_type(jax_attn.dot_product_attention(x, x, x, return_residual=True), tuple[Array, Array])
    assert_type(jax_attn.dot_product_attention(x, x, x, return_residual=flag), Array | tuple[Array, Array])
    assert_type(jax_attn.ring_attention(x, x, x, axis_name="x", return_residual=True), tuple[Array, Array])
