"""The `cudnn` implementation. Either of its passes can run beside the other pass of this library's kernels."""

import functools
import hashlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends.backend import Backend
from jax_attn._backends.cudnn import jax_primitives, limits
from jax_attn._backends.cudnn.exact_delta import with_exact_delta
from jax_attn._backends.cudnn.jax_primitives import CudnnCall
from jax_attn._backends.reference import gather_examples
from jax_attn._problem import Arrays, Operand, Pass, Problem, masks
from jax_attn._problem.derivatives import D_OUTPUT, Tangents
from jax_attn._problem.kernel_use import KernelUse, TileShape
from jax_attn._problem.operands import INPUTS, KEY, OUTPUT, QUERY, ROW_MAX, ROW_SUM, VALUE
from jax_attn._problem.passes import FORWARD, BackwardPass, ForwardPass, TangentPass
from jax_attn._problem.rows import unrounded_output
from jax_attn._problem.scores import BIAS, Bias, Scale
from jax_attn._problem.softmax import OutputRemainder

_MASKS = (masks.DenseMask, masks.QueryLengths, masks.KeyLengths, masks.Left, masks.Right)
_TILE = TileShape(queries=128, keys=128)  # A guess that sizes verification's samples: cuDNN's are undocumented.


class Cudnn(Backend):
    name, platform = "cudnn", "cuda"
    options = (Scale, Bias, Tangents, OutputRemainder, *_MASKS)
    highest_order = 0  # It has no tangent pass.

    def limits(self, problem: Problem, pass_: Pass) -> list[str]:
        is_requested = problem.config.implementation == self.name
        reasons = limits.common_refusals(problem) + ([] if is_requested else limits.differences(problem))
        if reasons or self.unsupported_options(problem):
            return reasons
        if (reasons := limits.installation_refusals(problem)) or isinstance(pass_, ForwardPass):
            return reasons
        return ["it has no forward mode"] if isinstance(pass_, TangentPass) else limits.backward_refusals(problem)

    def drawbacks(self, problem: Problem) -> list[str]:
        return [] if limits.is_faster(problem) else ["it is not known to be faster for this call; `tune` measures that"]

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        second_pass = "forward, if differentiated: also this library's kernel, unless `precise_gradients=False`"
        return [f"{pass_.name}: cuDNN", *[second_pass] * problem.config.precise_gradients]

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        return _verify_and_run(FORWARD, _forward, problem, arrays)

    def backward(self, problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        pass_ = BackwardPass(INPUTS + (BIAS,) * (BIAS in wrt))
        return _verify_and_run(pass_, functools.partial(_backward, BIAS in wrt), problem, arrays)


def _verify_and_run(pass_: Pass, run: Callable[[Problem, Arrays], Arrays], problem: Problem, arrays: Arrays) -> Arrays:
    """Runs a pass, verifying it first unless the call named cuDNN, which then runs unchecked as in `jax.nn`."""
    if problem.gate and problem.config.implementation != Cudnn.name:
        kernel_identity = (pass_.name, problem.tuning_key, jax_primitives.version(), jax.__version__)
        digest = hashlib.sha256(repr(kernel_identity).encode()).hexdigest()
        problem.gate(KernelUse(f"cudnn_{pass_.name}", digest, problem, arrays, pass_, _TILE, run, is_cudnn=True))
    return run(problem, arrays)


def _forward(problem: Problem, arrays: Arrays) -> Arrays:
    zero_beyond = problem.config.layout.zero_beyond
    output, log_sum_exp = jax_primitives.forward(_make_call(problem, arrays))
    rows = _rows_with_keys(problem, arrays)
    has_keys = jnp.broadcast_to(_row_mask(problem, rows), log_sum_exp.shape)
    row_max = jnp.where(has_keys, log_sum_exp, 0)
    return {OUTPUT: zero_beyond(output, rows), ROW_MAX: row_max, ROW_SUM: has_keys.astype(jnp.float32)}


def _backward(wants_d_bias: bool, problem: Problem, arrays: Arrays) -> Arrays:
    zero_beyond = problem.config.layout.zero_beyond
    rows, keys = _rows_with_keys(problem, arrays), arrays.get(masks.KEY_LENGTHS)
    has_keys = _row_mask(problem, rows) & (arrays[ROW_SUM] != 0)
    log_sum_exp = jnp.where(has_keys, arrays[ROW_MAX] + jnp.log(arrays[ROW_SUM]), 0)
    output, d_output = unrounded_output(arrays), zero_beyond(arrays[D_OUTPUT], rows)
    if output.dtype != d_output.dtype:
        output, d_output = with_exact_delta(output, d_output)
    d_query, d_key, d_value, *d_bias = jax_primitives.backward(
        _make_call(problem, arrays), output, log_sum_exp, d_output, wants_d_bias=wants_d_bias
    )
    gradients = {QUERY.gradient: zero_beyond(d_query, rows), KEY.gradient: zero_beyond(d_key, keys)}
    return gradients | {VALUE.gradient: zero_beyond(d_value, keys)} | ({BIAS.gradient: d_bias[0]} if d_bias else {})


def _make_call(problem: Problem, arrays: Arrays) -> CudnnCall:
    """The arguments for cuDNN, which needs unshared keys, zeros beyond the lengths, and no length of 0."""
    zero_beyond = problem.config.layout.zero_beyond
    config, arrays = problem.config, gather_examples(problem, arrays)
    query = zero_beyond(arrays[QUERY], _rows_with_keys(problem, arrays))
    key, value = (
        zero_beyond(
            jnp.broadcast_to(arrays[each], (problem.batch, *arrays[each].shape[1:])), arrays.get(masks.KEY_LENGTHS)
        )
        for each in (KEY, VALUE)
    )

    def lengths(operand: Operand, longest: int) -> Array:
        return jnp.maximum(arrays[operand], 1) if operand in arrays else jnp.full(problem.batch, longest, jnp.int32)

    (scale,), left = config.find_all(Scale), config.find(masks.Left)
    return CudnnCall(
        query,
        key,
        value,
        _bias_and_mask(problem, arrays),
        (lengths(masks.QUERY_LENGTHS, problem.query_length), lengths(masks.KEY_LENGTHS, problem.key_length))
        if limits.has_lengths(problem)
        else None,
        scale.factor,
        is_causal=config.find(masks.Right) is not None,
        window=None if left is None else min(left.side, problem.query_length) + 1,
        layout=config.layout,
    )


def _bias_and_mask(problem: Problem, arrays: Arrays) -> Array | None:
    bias = arrays.get(BIAS)
    if masks.DENSE_MASK in arrays:
        mask_bias = jnp.where(arrays[masks.DENSE_MASK], 0, jax_primitives.masking_bias(problem.dtype))
        bias = mask_bias if bias is None else bias + mask_bias.astype(bias.dtype)
    return None if bias is None else jnp.broadcast_to(bias, (*bias.shape[:2], problem.query_length, problem.key_length))


def _rows_with_keys(problem: Problem, arrays: Arrays) -> Array | None:
    """For each example, the number of leading rows that see a key; or None if all rows do."""
    rows, keys = arrays.get(masks.QUERY_LENGTHS), arrays.get(masks.KEY_LENGTHS)
    return rows if keys is None else jnp.where(keys == 0, 0, problem.query_length if rows is None else rows)


def _row_mask(problem: Problem, rows: Array | None) -> Array:
    """Whether each query is among its example's first `rows`, broadcastable to [B,1,T]."""
    if rows is None:
        return jnp.ones((1, 1, 1), bool)
    return jnp.arange(problem.query_length, dtype=jnp.int32)[None, None] < rows[:, None, None]
