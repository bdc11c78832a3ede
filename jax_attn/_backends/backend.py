"""What the core asks of an implementation."""

import math

from jax import Array

from jax_attn._problem import Arrays, Operand, Option, Pass, Problem, Settings
from jax_attn._problem.operands import QUERY
from jax_attn._problem.passes import ForwardPass
from jax_attn._problem.rows import RowStatistics
from jax_attn._problem.scores import SCALES, Scale
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.sparse import ChosenKeys


class Backend:
    """An implementation declares what it can serve in `options`, `highest_order` and `limits`, and runs the passes.

    Its arrays have exactly one batch axis, and no empty axis. Small operands are broadcast to their full size. Those
    that are large or keep their shape have only their own examples, and `Problem.examples_of` says which to read.
    """

    name: str
    platform: str | None = None  # None if it runs on every platform.
    group: str | None = None  # Another value of `implementation` that may choose it, such as "cuda".
    options: tuple[type[Option], ...] | None = None  # The exact types that it applies. None means any option.
    # The highest order of derivative that it has. A tangent pass's order is its number of directions, and a backward
    # pass's is one more. Higher ones run on `blockwise`.
    highest_order: float = math.inf
    common_settings: tuple[str, ...] = ()  # Those on which a call's passes must agree, to compute identical scores.
    is_batch_invariant = False  # Whether its forward pass can apply `BatchInvariant`, which promises nothing of others.

    def refusals(self, problem: Problem, pass_: Pass) -> list[str]:
        """Every reason why it cannot serve this pass. An option that it does not declare is one, so none is ignored."""
        reasons = self.unsupported_options(problem) + self.limits(problem, pass_)
        if problem.config.find(BatchInvariant) and isinstance(pass_, ForwardPass) and not self.is_batch_invariant:
            reasons.append("the order of its sums depends on the call's shapes, so it cannot be `batch_invariant`")
        return reasons

    def unsupported_options(self, problem: Problem) -> list[str]:
        unknown = (option for option in problem.config.options if self.options and type(option) not in self.options)
        return list(dict.fromkeys(f"it does not take {option.argument}" for option in unknown))

    def limits(self, problem: Problem, pass_: Pass) -> list[str]:
        """The reasons that are not options: dtypes, sizes and hardware."""
        return []

    def has_kernel_for(self, problem: Problem, order: int) -> bool:
        """Whether it runs a pass of this order that has tangents. The sparse kernels take none."""
        return order <= self.highest_order and not (self.platform and problem.config.find(ChosenKeys))

    def drawbacks(self, problem: Problem) -> list[str]:
        """Every reason to prefer another implementation, although this one can serve."""
        return []

    def candidates(self, problem: Problem, pass_: Pass) -> list[Settings]:
        """Every valid value of `Problem.settings` that is worth timing. The first is what it does without any."""
        return [Settings()]

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        """How it would run a pass, in a few lines for `explain`."""
        raise NotImplementedError

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        """Returns each of `Config.results`, in its `Config.result_dtype`."""
        raise NotImplementedError

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        """Returns `TANGENT_RESULTS` in at least float32. It is never given the `OUTPUT`."""
        raise NotImplementedError

    def backward(self, problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        """Returns at least the gradients with respect to `wrt`, in any float dtype. See `RowStatistics`.

        The gradient of a shared operand may still have the call's examples or heads, and the caller then sums it.
        """
        raise NotImplementedError

    def sums_shared_keys(self, problem: Problem) -> bool:
        """Whether `backward` sums the gradients of shared keys and values itself, without one for each example."""
        return False


def query_and_scale_gradients(problem: Problem, arrays: Arrays, d_scaled_query: Array) -> Arrays:
    """Returns the gradients of the query and of a traced scale, from the float32 gradient of their product."""
    layout = problem.config.layout
    if scale := problem.config.find(Scale):
        return {QUERY.gradient: d_scaled_query * scale.factor}
    d_scales = RowStatistics(arrays, layout).dots(arrays[QUERY], d_scaled_query).sum(axis=(1, 2))
    return {QUERY.gradient: d_scaled_query * layout.broadcast_examples(arrays[SCALES]), SCALES.gradient: d_scales}
