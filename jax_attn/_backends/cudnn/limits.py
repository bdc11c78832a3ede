"""What cuDNN can run in each pass, and where it is faster than this library's kernels.

The limits are those that JAX and NVIDIA's cudnn-frontend check. None has been seen on a GPU.
"""

import jax
import jax.numpy as jnp

from jax_attn._backends.cudnn import jax_primitives
from jax_attn._problem import Layout, Problem
from jax_attn._problem.masks import DenseMask, KeyLengths, Left, QueryLengths, Right
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.scores import Bias

_DATA_CENTRE_BLACKWELL = (100, 103)


def installation_refusals(problem: Problem) -> list[str]:
    """The reasons why the installed cuDNN or JAX cannot serve this call."""
    version = jax_primitives.version()
    if version is None:
        return ["JAX finds no cuDNN"]
    oldest = 91100 if problem.target.capability == 103 else 91002 if problem.head_dim != problem.value_dim else 0
    if version < oldest:
        return [f"this call needs cuDNN 9.{oldest % 10000 // 100}.{oldest % 100} or newer on this GPU"]
    return [reason] if (reason := jax_primitives.incompatibility()) else []


def common_refusals(problem: Problem) -> list[str]:
    """The limits of both passes. Sinks and precise gradients rule out only the forward, whose options they are."""
    config, capability = problem.config, problem.target.capability or 0
    if any(map(jax.export.is_symbolic_dim, config.sizes(problem.shapes).values())):
        return ["it needs concrete sizes, and these are symbolic"]
    reasons = ["it does not take `time_major`"] * (config.layout is Layout.TIME_MAJOR)
    if (config.find(Left) or config.find(Right)) and config.find(Right) != Right(0):
        reasons.append("it does not take a `local_window_size` that is not causal")
    if config.precise_gradients and config.implementation != "cudnn":
        reasons.append("its forward pass does not return the output's remainder, which `precise_gradients` needs")
    if capability < 80:
        reasons.append("it needs Ampere (sm_80) or newer")
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        reasons.append("it takes only bfloat16 and float16")
    widest, dims = 256 if capability >= 90 else 128, (problem.head_dim, problem.value_dim)
    if any(dim % 8 or dim > widest for dim in dims):
        reasons.append(f"on this GPU its head dims are multiples of 8, up to {widest}")
    if capability < 90 and problem.head_dim != problem.value_dim:
        reasons.append("it needs Hopper or newer for a value head dim that differs from the key's")
    if config.find(Left) and problem.query_length > problem.key_length and not has_lengths(problem):
        reasons.append("it takes no window with more queries than keys")
    return reasons


def backward_refusals(problem: Problem) -> list[str]:
    config, version = problem.config, jax_primitives.version() or 0
    has_bias = config.find(Bias) or config.find(DenseMask)
    odd_length = problem.query_length % 2 or problem.key_length % 2
    refused = {
        "it cannot differentiate the log-sum-exp": problem.has_lse_cotangent,
        "its backward pass is not `reproducible`": config.reproducible,
        "on this GPU its backward pass takes head dims up to 128": not _has_backward_kernel(problem, version),
        "its backward pass refuses one query with one key": problem.query_length == problem.key_length == 1,
        "with a bias or a mask, its backward pass needs even lengths and no window": has_bias
        and (odd_length or config.find(Left)),
        "the backward pass of cuDNN 9.10.0 and 9.10.1 is faulty": version in (91000, 91001),
    }
    return [reason for reason, holds in refused.items() if holds]


def _has_backward_kernel(problem: Problem, version: int) -> bool:
    dims = (problem.head_dim, problem.value_dim)
    if max(dims) <= 128 or problem.target.capability == 90:
        return True
    since = {(192, 128): 91100, (256, 256): 92300}
    return problem.target.capability in _DATA_CENTRE_BLACKWELL and dims in since and version >= since[dims]


def differences(problem: Problem) -> list[str]:
    """The reasons why cuDNN's results might differ from this library's. Naming cuDNN overrides them."""
    config = problem.config
    can_empty_a_row = config.find(Bias) or config.find(DenseMask) or (config.find(Left) and has_lengths(problem))
    return ["these masks can leave a row no key, where cuDNN does not promise zeros"] if can_empty_a_row else []


def is_faster(problem: Problem) -> bool:
    """Whether NVIDIA's published rates beat kernels on mma.sync, which are all that this library has for Blackwell."""
    return (
        problem.target.capability in _DATA_CENTRE_BLACKWELL
        and max(problem.head_dim, problem.value_dim) <= 128
        and min(problem.query_length, problem.key_length) >= 1024
        and problem.key_length % 128 == 0
        # Each of these would cost a copy of the inputs.
        and not (has_lengths(problem) or problem.is_shared(KEY) or problem.is_shared(VALUE))
    )


def has_lengths(problem: Problem) -> bool:
    return bool(problem.config.find(QueryLengths) or problem.config.find(KeyLengths))
