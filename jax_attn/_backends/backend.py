"""What the core asks of an implementation."""

import math

from jax import Array

from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.rows import Rows
from jax_attn._problem.scores import Scale
from jax_attn._problem.tuning import Direction, Settings


class Backend:
    """Its arrays have exactly one batch axis, and no empty axis.

    Operands have their full size, unless they are large or keep their shape. Those have only their own examples, and
    `Problem.examples_of` says which.
    """

    name: str
    platform: str | None = None  # None for all of them.
    group: str | None = None  # Another value of `implementation` that may choose it.
    # The settings on which a call's two passes must agree, to find the very same scores.
    common_settings: tuple[str, ...] = ()
    # Of the derivatives that it has. A tangent pass's is its count of directions, and a backward pass's one more.
    highest_order: float = math.inf

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason for which it cannot serve the problem's forward pass, nor so any other."""
        return []

    def derivative_refusals(self, problem: Problem, is_tangent: bool) -> list[str]:
        """Every further one for its tangent or its backward pass."""
        return []

    def drawbacks(self, problem: Problem) -> list[str]:
        """Every reason to prefer another one, although it can serve."""
        return []

    def candidates(self, problem: Problem, direction: Direction) -> list[Settings]:
        """Every valid value of `Problem.settings` that is worth timing. The first is what it does without any."""
        return [Settings()]

    def describe(self, problem: Problem, direction: Direction) -> list[str]:
        """How it would run a pass, in a few lines for people."""
        raise NotImplementedError

    def describe_tangents(self, problem: Problem) -> str:
        """Likewise, along a direction that moves the query, the key and the value. Only kernels are asked."""
        raise NotImplementedError

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        """Each of `Config.results`, in its `Config.result_dtype`."""
        raise NotImplementedError

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        """Each of `TANGENT_RESULTS` in at least float32, for a pass that has no `output`."""
        raise NotImplementedError

    def sums_shared_keys(self, problem: Problem) -> bool:
        """Whether `backward` needs no gradient of the keys and values for each example that shares them."""
        return False

    def backward(self, problem: Problem, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        """At least the `wanted` gradients, in any float dtype. `Rows` says what the arrays' statistics mean.

        The gradient of a shared operand may still have the call's examples or heads, and the caller then sums it.
        """
        raise NotImplementedError


def through_the_scale(problem: Problem, arrays: Arrays, d_scaled_query: Array) -> Arrays:
    """The gradients of the query and of a traced scale, from the float32 gradient of their product."""
    config = problem.config
    if scale := config.find(Scale):
        return {"d_query": d_scaled_query * scale.factor}
    scales = arrays["scales"].reshape((1, -1, 1, 1) if config.time_major else (-1, 1, 1, 1))
    d_scales = Rows(arrays, config.time_major).dots(arrays["query"], d_scaled_query).sum(axis=(1, 2))
    return {"d_query": d_scaled_query * scales, "d_scales": d_scales}
