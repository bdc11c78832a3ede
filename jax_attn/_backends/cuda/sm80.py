"""The `cuda_sm80` family: mma.sync kernels, for Ampere and everything newer."""

import math

import jax.numpy as jnp
import numpy as np

from jax_attn._backends import functions
from jax_attn._backends.cuda import programs, schedule, sm80_tiles, source
from jax_attn._backends.cuda.binding import strided
from jax_attn._backends.cuda.family import Family, KernelSpec
from jax_attn._backends.cuda.launches import BackwardLaunch, DerivativeLaunch, ForwardLaunch, GradientLaunch
from jax_attn._backends.cuda.parameters import Absent, Strided
from jax_attn._backends.cuda.source import Source
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program import derivatives, lowering
from jax_attn._problem.operands import INPUTS, T_LOG_SUM_EXP, T_OUTPUT, Arrays, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import BIAS, SCALES, SLOPES


def _forward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    launch = ForwardLaunch(problem, arrays, tiles)
    merging = min(ceil_div(launch.merging_warps, tiles.threads // 32), launch.jobs)
    return launch.finish(Source("sm80", "forward"), launch.jobs + merging)


def _tangent(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    (direction,) = problem.config.directions
    moving = {each.name: each in direction.primals for each in (*INPUTS, BIAS, SCALES, SLOPES)}
    score = ["score"] * derivatives.moves_score(problem.config, direction.primals)
    of_functions = [
        derivatives.tangents(derivatives.of_function(function), ((*(each.name for each in direction.primals), *score),))
        for function in problem.config.find_all(ScoreMod)
    ]
    launch = DerivativeLaunch(problem, arrays, tiles, *of_functions)
    for operand in (*INPUTS, BIAS):
        own, primal = operand.tangent(), launch.parameters[operand.name]
        if own in arrays:
            tangent = strided(launch.input(arrays[own])) if operand == BIAS else launch.rows(arrays[own])
            launch.parameters |= {own.name: tangent, f"{own.name}_examples": launch.small(problem.examples_of(own))}
        else:
            absent = Strided(Absent(primal.data.dtype), **primal.strides)
            launch.parameters |= {own.name: absent, f"{own.name}_examples": Absent(np.int32)}
    batch, heads, queries = problem.batch, problem.heads, problem.query_length
    launch.parameters |= {
        **{
            own.name: launch.small(arrays[own]) if own in arrays else Absent(np.float32)
            for own in (SCALES.tangent(), SLOPES.tangent())
        },
        "t_output": launch.output_rows(batch, queries, heads, problem.value_dim, np.float32),
        "t_log_sum_exp": launch.output((batch, heads, queries)),
    }
    prelude = [source.constants("moving", moving), *(programs.tangent_source(problem, each) for each in of_functions)]
    blocks = launch.schedule(heads, tiles.query_tiles(problem), schedule.forward(problem, tiles))
    found = launch.run(Source("sm80", "tangent", prelude=lambda _: "\n".join(prelude)), blocks)
    return {T_OUTPUT: found["t_output"][..., : problem.value_dim], T_LOG_SUM_EXP: found["t_log_sum_exp"]}


def _backward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    return BackwardLaunch(problem, arrays, tiles).finish(Source("sm80", "backward"))


def _bias_gradient(problem: Problem, arrays: Arrays, tiles: sm80_tiles.ScoreGradientTiles, wrt: Operand) -> Arrays:
    """`wrt` is `BIAS` or `SLOPES`."""
    of_slopes = wrt == SLOPES
    per_query = not of_slopes and problem.shapes[BIAS].shape[-2] > 1

    # The result's own batch axes and heads. Blocks sum over those of size 1; see sm80/bias_gradient.cu.
    *own_batch, own_heads = problem.shapes[BIAS].shape[:-2] if per_query else (*problem.batch_shape(), problem.heads)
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
    file = Source("sm80", "bias_gradient", prelude=lambda _: source.constants("of_slopes", of_slopes))
    sums = launch.run(file, blocks)["d_bias"]
    return {wrt.gradient: sums.sum(axis=(2, 3)) if of_slopes else sums}


def _function_gradient(problem: Problem, arrays: Arrays, tiles: Tiles, wrt: tuple[Operand, ...]) -> Arrays:
    sums = {}
    function, names = problem.config.find(ScoreMod), tuple(operand.name for operand in wrt)
    if function and (learned := (program := lowering.backward(function.program, names)).additions()):
        launch = GradientLaunch(problem, arrays, tiles, program)
        for name in learned:
            launch.parameters[f"d_{name}"] = programs.sums_for(problem, tiles, launch.parameters[name], launch.output)
        file = Source("sm80", "function_gradient", prelude=lambda _: programs.gradient_source(problem, program))
        found = launch.run(file, problem.batch * problem.heads * tiles.key_tiles(problem))
        sums = {function.operand_named(name): programs.total_of(found[f"d_{name}"]) for name in learned}
    return functions.gradients(problem, arrays, wrt, sums, programs.padding(problem, tiles))


class Sm80(Family):
    name = "cuda_sm80"
    widest = (576, 512)
    forward_kernel = KernelSpec("mma.sync", _forward, sm80_tiles.forward, sm80_tiles.forward_fits)
    backward_kernel = KernelSpec(
        "mma.sync", _backward, sm80_tiles.backward, sm80_tiles.backward_fits, divides_groups=True
    )
    tangent_kernel = KernelSpec("mma.sync", _tangent, sm80_tiles.tangent, sm80_tiles.tangent_fits)
    bias_gradient_kernel = KernelSpec("mma.sync", _bias_gradient, sm80_tiles.bias_gradient)
    function_gradient_kernel = KernelSpec("mma.sync", _function_gradient, sm80_tiles.function_gradient)
