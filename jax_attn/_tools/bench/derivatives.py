"""The tasks that go beyond a gradient. Each is a function of the inputs, a direction, and the output's weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Three = tuple[Array, Array, Array]  # Like the query, the key and the value.


class Derivative(NamedTuple):
    products: int  # For each score, as the kernels count them.
    is_like_output: bool  # Whether the first result is. Otherwise the first three are like the inputs.


DERIVATIVES = {
    "jvp": Derivative(2 + 5, True),
    "jvp-of-jvp": Derivative(2 + 5 + 10, True),
    "jvp-of-grad": Derivative(2 + 5 + 5 + 12, False),
    "grad-of-grad": Derivative(2 + 5 + 5 + 10 + 5, False),
    "grad-of-jvp": Derivative(2 + 5 + 10 + 5, False),
    "jvp-of-jvp-of-grad": Derivative(2 + 5 + 10 + 12 + 21, False),
}


def results_of(task: str, attend: Callable[..., Array], inputs: Three, direction: Three, weights: Array) -> list[Array]:
    """The highest derivative comes first. With it comes what a user would keep: the output, or the gradient."""

    def loss(*inputs: Array) -> Array:
        return (weights * attend(*inputs) ** 2).sum(dtype=jnp.promote_types(weights.dtype, jnp.float32)) / 2

    def tangent(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: jax.jvp(function, inputs, direction)[1]

    gradient = jax.grad(loss, (0, 1, 2))
    if task == "grad-of-grad":
        return list(jax.vjp(gradient, *inputs)[1](direction))
    if task == "grad-of-jvp":
        return list(jax.grad(tangent(loss), (0, 1, 2))(*inputs))
    function: Callable[..., Any] = attend if DERIVATIVES[task].is_like_output else gradient
    function = tangent(function) if task.startswith("jvp-of-jvp") else function
    return jax.tree.leaves(jax.jvp(function, inputs, direction)[::-1])
