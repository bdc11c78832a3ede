"""cuDNN as an implementation of single passes, which only `tune` chooses. It takes the calls that it does our way.

`jax.nn` offers neither pass alone: it rounds the log-sum-exp that it returns, and its backward pass follows its own
forward pass. But `jax.vjp` returns a pytree of what that forward pass keeps. So ours reads the statistics from there,
and our backward pass puts another pass's results in their place, which leaves cuDNN's forward pass unused.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import cudnn
from jax_attn._backends.backend import Backend
from jax_attn._backends.xla import zero_beyond
from jax_attn._problem.masks import DenseMask, Left
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import Bias
from jax_attn._problem.tuning import Direction

_INPUTS = ("query", "key", "value")


def limits(problem: Problem) -> list[str]:
    """Why cuDNN could not run the call at all, as far as that is known without asking it."""
    reasons = cudnn.refusals(problem.config, problem.shapes)
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        reasons.append("it takes only bfloat16 and float16")
    if problem.head_dim % 8 or problem.head_dim > 256:
        reasons.append("its head dims are multiples of 8, up to 256")
    return reasons


def differences(problem: Problem) -> list[str]:
    """Why its results might not be ours."""
    config, has_lengths = problem.config, "query_lengths" in problem.shapes or "key_lengths" in problem.shapes
    can_outrun_keys = config.find(Left) and (has_lengths or problem.query_length > problem.key_length)
    can_empty_a_row = config.find(Bias) or config.find(DenseMask) or can_outrun_keys
    return ["these masks can leave a row no key, where cuDNN does not promise zeros"] if can_empty_a_row else []


class Cudnn(Backend):
    name, platform = "cudnn", "cuda"
    highest_order = 0  # It has no tangent pass.

    def refusals(self, problem: Problem) -> list[str]:
        reasons = limits(problem) + differences(problem)
        if problem.has_row_gradient:
            reasons.append("it cannot differentiate the log-sum-exp")
        if not reasons:
            try:
                jax.eval_shape(lambda arrays: self.forward(problem, arrays), problem.shapes)
            except Exception as error:  # `jax.nn` refuses a GPU or a version of cuDNN with errors of any type.
                reasons.append(str(error))
        return reasons

    def describe(self, problem: Problem, direction: Direction) -> list[str]:
        return [f"{direction}: cuDNN, through `jax.nn`"]

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        rows, keys = _lengths(problem, arrays)
        kept = _Kept.of(problem, arrays, rows, keys)
        is_live = _is_live(problem, rows)
        row_max = jnp.where(is_live, kept.leaves[kept.log_sum_exp], 0)
        row_sum = jnp.broadcast_to(is_live, row_max.shape).astype(jnp.float32)
        return {"output": zero_beyond(kept.leaves[kept.output], rows), "row_max": row_max, "row_sum": row_sum}

    def backward(self, problem: Problem, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        rows, keys = _lengths(problem, arrays)
        kept = _Kept.of(problem, arrays, rows, keys)
        is_live = _is_live(problem, rows) & (arrays["row_sum"] != 0)
        kept.leaves[kept.output] = arrays["output"]
        kept.leaves[kept.log_sum_exp] = jnp.where(is_live, arrays["row_max"] + jnp.log(arrays["row_sum"]), 0)
        gradients = jax.tree.unflatten(kept.tree, kept.leaves)(zero_beyond(arrays["d_output"], rows))
        return {
            f"d_{name}": zero_beyond(x, length)
            for name, x, length in zip(_INPUTS, gradients, (rows, keys, keys), strict=True)
        }


def _lengths(problem: Problem, arrays: Arrays) -> tuple[Array | None, Array | None]:
    """How many rows see a key, and how many keys there are."""
    rows, keys = arrays.get("query_lengths"), arrays.get("key_lengths")
    return rows if keys is None else jnp.where(keys == 0, 0, problem.query_length if rows is None else rows), keys


def _is_live(problem: Problem, rows: Array | None) -> Array:
    """[B,1,T]"""
    if rows is None:
        return jnp.ones((1, 1, 1), bool)
    return jnp.arange(problem.query_length, dtype=jnp.int32)[None, None] < rows[:, None, None]


class _Kept(NamedTuple):
    """What cuDNN's forward pass keeps, and where among that its results are."""

    leaves: list[Array]
    output: int
    log_sum_exp: int
    tree: Any  # With the leaves, it is the backward pass.

    @classmethod
    def of(cls, problem: Problem, arrays: Arrays, rows: Array | None, keys: Array | None) -> "_Kept":
        """cuDNN gets zeros beyond the lengths, and no length of 0."""
        inputs = [zero_beyond(arrays[name], length) for name, length in zip(_INPUTS, (rows, keys, keys), strict=True)]
        lengths = {name: jnp.maximum(arrays[name], 1) for name in ("query_lengths", "key_lengths") if name in arrays}

        def attend(*inputs: Array) -> Array:
            return cudnn.attend(problem.config, dict(zip(_INPUTS, inputs, strict=True)) | lengths, False)["output"]

        output, pull_back = jax.vjp(attend, *inputs)
        leaves, tree = jax.tree.flatten(pull_back)

        def only(shape: tuple[int, ...], dtype: Any) -> int:
            found = [at for at, x in enumerate(leaves) if (x.shape, x.dtype) == (shape, dtype)]
            found = [at for at in found if not any(leaves[at] is x for x in inputs)]
            if len(found) != 1:
                raise NotImplementedError(
                    f"jax {jax.__version__} keeps cuDNN's results in a way that is not known here"
                )
            return found[0]

        statistics = (problem.batch, problem.heads, problem.query_length)
        return cls(leaves, only(output.shape, output.dtype), only(statistics, jnp.float32), tree)
