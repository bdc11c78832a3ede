"""The tasks that time forward-mode and higher derivatives."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

DerivativeTask = Literal["jvp", "jvp-of-jvp", "jvp-of-grad", "grad-of-grad", "grad-of-jvp", "jvp-of-jvp-of-grad"]
Primals = tuple[Array, ...]  # The query, key and value, or their tangents.


class Derivative(NamedTuple):
    products: int  # The number of matrix products for each tile, as the kernels count them.
    is_like_output: bool  # Whether it is shaped like the output, or else like the query, key and value.


DERIVATIVES = {
    "jvp": Derivative(2 + 5, True),
    "jvp-of-jvp": Derivative(2 + 5 + 10, True),
    "jvp-of-grad": Derivative(2 + 5 + 5 + 12, False),
    "grad-of-grad": Derivative(2 + 5 + 5 + 10 + 5, False),
    "grad-of-jvp": Derivative(2 + 5 + 10 + 5, False),
    "jvp-of-jvp-of-grad": Derivative(2 + 5 + 10 + 12 + 21, False),
}


def results_of(
    task: str, attention: Callable[..., Array], inputs: Primals, direction: Primals, weights: Array
) -> list[Array]:
    """Returns the task's highest derivative, and then the lower one that a JVP yields with it.

    Gradients are those of sum(weights * output**2) / 2, and tangents are along `direction`.
    """

    def loss(*inputs: Array) -> Array:
        return (weights * attention(*inputs) ** 2).sum(dtype=jnp.promote_types(weights.dtype, jnp.float32)) / 2

    def tangent(function: Callable[..., object]) -> Callable[..., object]:
        return lambda *inputs: jax.jvp(function, inputs, direction)[1]

    gradient = jax.grad(loss, (0, 1, 2))
    if task == "grad-of-grad":
        return list(jax.vjp(gradient, *inputs)[1](direction))
    if task == "grad-of-jvp":
        return list(jax.grad(tangent(loss), (0, 1, 2))(*inputs))
    function: Callable[..., object] = attention if DERIVATIVES[task].is_like_output else gradient
    function = tangent(function) if task in ("jvp-of-jvp", "jvp-of-jvp-of-grad") else function
    return jax.tree.leaves(jax.jvp(function, inputs, direction)[::-1])
