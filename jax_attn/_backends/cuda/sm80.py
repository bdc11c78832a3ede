"""The `cuda_sm80` family: mma.sync kernels, for Ampere and everything newer."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda import gpus, sm80_tiles
from jax_attn._backends.cuda.launches import BackwardLaunch, ForwardLaunch, GradientLaunch, strided
from jax_attn._problem.problem import Forward, Gradients, Operands, Problem, Upstream

refusals = gpus.refusals


def describe(problem: Problem) -> list[str]:
    return [describe_forward(problem), f"backward: mma.sync, {sm80_tiles.backward(problem)}", *describe_rest(problem)]


def describe_forward(problem: Problem) -> str:
    tiles, splits = sm80_tiles.forward(problem)
    folded = f", {tiles.fold} heads in a tile" if tiles.fold > 1 else ""
    return f"forward: mma.sync, {tiles}{folded}" + (f", keys split {splits} ways" if splits > 1 else "")


def describe_rest(problem: Problem) -> list[str]:
    """What both families do alike."""
    lines = []
    if problem.shapes.bias is not None and problem.shapes.bias.shape[-1] > 1:
        lines.append(f"bias gradient, if wanted: mma.sync, {sm80_tiles.bias_gradient(problem)}")
    if problem.head_dim % 8 or problem.value_dim % 8:
        lines.append("inputs are first copied, to pad their head dims to multiples of 8")
    if problem.dtype == jnp.float32:
        lines.append("float32 products run in TF32")
    return lines


def forward(problem: Problem, operands: Operands) -> Forward:
    launch = ForwardLaunch(problem, operands, *sm80_tiles.forward(problem))
    return launch.finish("sm80_forward", launch.blocks)


def backward(problem: Problem, operands: Operands, upstream: Upstream, bias_gradient: bool) -> Gradients:
    gradients = BackwardLaunch(problem, operands, upstream, sm80_tiles.backward(problem)).finish("sm80_backward")
    return gradients._replace(bias=differentiate_bias(problem, operands, upstream) if bias_gradient else None)


def differentiate_bias(problem: Problem, operands: Operands, upstream: Upstream) -> Array:
    assert problem.shapes.bias is not None
    shape, tiles = problem.shapes.bias.shape, sm80_tiles.bias_gradient(problem)
    per_query = shape[-2] > 1

    # The result's own batch axes and heads. Blocks sum over those of size 1; see sm80_bias_gradient.cu.
    *own_batch, own_heads = shape[:-2] if per_query else (*problem.batch_shape, problem.heads)
    rows = problem.query_length if per_query else tiles.scores.down
    examples = jnp.arange(problem.batch, dtype=jnp.int32).reshape(problem.batch_shape)
    shared_axes_last = sorted(range(examples.ndim), key=lambda axis: own_batch[axis] == 1)
    sharers = examples.transpose(shared_axes_last).reshape(math.prod(own_batch), -1)

    launch = GradientLaunch(problem, operands, upstream, tiles)
    launch.parameters |= {
        "sharers": launch.input(sharers),
        "examples_per_block": np.int32(sharers.shape[1]),
        "heads_per_block": np.int32(problem.heads // own_heads),
        "d_bias": strided(launch.output((len(sharers), own_heads, rows, problem.key_length))),
    }
    blocks = len(sharers) * own_heads * (tiles.query_tiles(problem) if per_query else 1) * tiles.key_tiles(problem)
    d_bias = launch.run("sm80_bias_gradient", blocks)["d_bias"].reshape(*own_batch, own_heads, rows, -1)
    return d_bias.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
