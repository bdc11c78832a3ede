"""The CPU implementation: each pass is one XLA FFI call into csrc/cpu."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_attn._extension import native
from jax_attn._problem import dropout
from jax_attn._problem.problem import Forward, Gradients, Operands, Problem, Upstream

FORWARD, BACKWARD = "jax_attn_cpu_forward", "jax_attn_cpu_backward"
jax.ffi.register_ffi_target(FORWARD, native.cpu.forward, platform="cpu")
jax.ffi.register_ffi_target(BACKWARD, native.cpu.backward, platform="cpu")

_LONGEST_AXIS = 2**31 - 1  # Lengths and example numbers are int32.
_WIDEST_HEAD = 2**14  # Each thread keeps a few hundred rows of scratch.
_UNUSED = ShapeDtypeStruct((0,), np.float32)  # The handlers take an empty buffer for an absent one.


def refusals(problem: Problem) -> list[str]:
    reasons = []
    if problem.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        reasons.append(f"it takes float32, bfloat16 and float16, not {problem.dtype}")
    limits = {
        "batch size": (problem.batch, _LONGEST_AXIS),
        "query length": (problem.query_length, _LONGEST_AXIS),
        "key length": (problem.key_length, _LONGEST_AXIS),
        "head dim": (problem.head_dim, _WIDEST_HEAD),
        "value head dim": (problem.value_dim, _WIDEST_HEAD),
    }
    # The symbolic sizes of `jax.export` need no check: JAX evaluates them in 32 bits.
    known = {name: limit for name, limit in limits.items() if isinstance(limit[0], int)}
    return reasons + [
        f"its largest {name} is {most}, not {size}" for name, (size, most) in known.items() if size > most
    ]


def describe(problem: Problem) -> list[str]:
    is_short = problem.query_length <= native.cpu.SHORT_QUERY
    forward = "the decode kernel, which splits the keys" if is_short else "blocks of queries"
    return [
        f"instruction set: {native.cpu.chosen_variant(problem.dtype == jnp.bfloat16, is_short)}",
        f"forward: {forward} across threads",
        "backward: blocks of keys across threads, summed in a fixed order",
    ]


def forward(problem: Problem, operands: Operands) -> Forward:
    output = ShapeDtypeStruct((*operands.query.shape[:-1], problem.value_dim), problem.dtype)
    statistic = ShapeDtypeStruct((problem.batch, problem.heads, problem.query_length), np.float32)
    return Forward(*_call(FORWARD, problem, operands, (), [output, statistic, statistic]))


def backward(problem: Problem, operands: Operands, upstream: Upstream, bias_gradient: bool) -> Gradients:
    batch, heads, queries = upstream.delta.shape
    d_query = ShapeDtypeStruct(operands.query.shape, problem.dtype if operands.scale is None else np.float32)
    d_key, d_value = (ShapeDtypeStruct(x.shape, x.dtype) for x in (operands.key, operands.value))
    d_bias = workspace = _UNUSED
    if d_query.dtype != np.float32:
        workspace = ShapeDtypeStruct((batch, heads, queries, problem.head_dim), np.float32)

    # A bias that all queries share gets one row for each head, so that heads need not take turns at it.
    bias = operands.bias if bias_gradient else None
    by_head = bias is not None and bias.shape[2] == 1
    if bias is not None:
        d_bias = ShapeDtypeStruct((batch, heads, 1, problem.key_length) if by_head else bias.shape, np.float32)

    more = (upstream.d_output, *upstream.sources)
    results = [d_query, d_key, d_value, d_bias, workspace]
    query, key, value, bias_sums, _ = _call(BACKWARD, problem, operands, more, results)
    if by_head:
        bias_sums = problem.sum_to_bias(bias_sums)
    return Gradients(query, key, value, bias_sums if bias_gradient else None)


def _call(
    target: str, problem: Problem, operands: Operands, more: tuple[Array | None, ...], results: list[ShapeDtypeStruct]
) -> Any:
    config = problem.config
    examples = [None if getattr(operands, name) is None else problem.examples_of(name) for name in ("bias", "mask")]
    inputs = [np.empty(_UNUSED.shape, _UNUSED.dtype) if x is None else x for x in (*operands, *examples, *more)]
    return jax.ffi.ffi_call(target, results)(
        *inputs,
        time_major=config.time_major,
        left=np.int64(-1 if config.left is None else config.left),
        right=np.int64(-1 if config.right is None else config.right),
        scale=np.float32(config.scale or 0),
        soft_cap=np.float32(config.soft_cap or 0),
        drop_below=dropout.threshold(config.dropout_rate),
        keep_factor=np.float32(1 / (1 - config.dropout_rate)),
    )
