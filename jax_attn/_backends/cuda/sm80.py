"""The `cuda_sm80` family: mma.sync kernels, for Ampere and everything newer."""

import math

import jax.numpy as jnp
import numpy as np

from jax_attn._backends import functions
from jax_attn._backends.cuda import programs, sm80_tiles
from jax_attn._backends.cuda.binding import strided
from jax_attn._backends.cuda.family import Family, KernelSpec
from jax_attn._backends.cuda.launches import BackwardLaunch, ForwardLaunch, GradientLaunch
from jax_attn._backends.cuda.source import Source
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._problem.functions import ScoreMod
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.program import lowering


def _forward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    launch = ForwardLaunch(problem, arrays, tiles)
    merging = min(ceil_div(launch.merging_warps, tiles.threads // 32), launch.jobs)
    return launch.finish(Source("sm80", "forward"), launch.jobs + merging)


def _backward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    return BackwardLaunch(problem, arrays, tiles).finish(Source("sm80", "backward"))


def _bias_gradient(problem: Problem, arrays: Arrays, tiles: sm80_tiles.ScoreGradientTiles) -> Arrays:
    shape = problem.shapes["bias"].shape
    per_query = shape[-2] > 1

    # The result's own batch axes and heads. Blocks sum over those of size 1; see sm80/bias_gradient.cu.
    *own_batch, own_heads = shape[:-2] if per_query else (*problem.batch_shape(), problem.heads)
    rows = problem.query_length if per_query else tiles.scores.down
    examples = jnp.arange(problem.batch, dtype=jnp.int32).reshape(problem.batch_shape())
    shared_axes_last = sorted(range(examples.ndim), key=lambda axis: own_batch[axis] == 1)
    readers = examples.transpose(shared_axes_last).reshape(math.prod(own_batch), -1)

    launch = GradientLaunch(problem, arrays, tiles)
    launch.parameters |= {
        "readers": launch.input(readers),
        "examples_per_block": np.int32(readers.shape[1]),
        "heads_per_block": np.int32(problem.heads // own_heads),
        "d_bias": strided(launch.output((len(readers), own_heads, rows, problem.key_length))),
    }
    blocks = len(readers) * own_heads * (tiles.query_tiles(problem) if per_query else 1) * tiles.key_tiles(problem)
    return launch.run(Source("sm80", "bias_gradient"), blocks)


def _function_gradient(problem: Problem, arrays: Arrays, tiles: Tiles, wanted: tuple[str, ...]) -> Arrays:
    sums = {}
    if learned := functions.learned(problem, wanted):
        (function,) = problem.config.every(ScoreMod)
        launch = GradientLaunch(problem, arrays, tiles, lowering.backward(function.program, learned))
        for name in learned:
            launch.parameters[f"d_{name}"] = programs.sums_for(problem, tiles, launch.parameters[name], launch.output)
        source = Source("sm80", "function_gradient", prelude=lambda _: programs.gradient_source(problem, learned))
        found = launch.run(source, problem.batch * problem.heads * tiles.key_tiles(problem))
        sums = {name: programs.total_of(found[f"d_{name}"]) for name in learned}
    return functions.gradients(problem, arrays, wanted, sums, programs.padding(problem, tiles))


class Sm80(Family):
    name = "cuda_sm80"
    forward_kernel = KernelSpec("mma.sync", _forward, sm80_tiles.forward, sm80_tiles.forward_fits)
    backward_kernel = KernelSpec(
        "mma.sync", _backward, sm80_tiles.backward, sm80_tiles.backward_fits, divides_groups=True
    )
    bias_gradient_kernel = KernelSpec("mma.sync", _bias_gradient, sm80_tiles.bias_gradient)
    function_gradient_kernel = KernelSpec("mma.sync", _function_gradient, sm80_tiles.function_gradient)
