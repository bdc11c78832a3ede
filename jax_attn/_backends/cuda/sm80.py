"""The `cuda_sm80` family: mma.sync kernels, for Ampere and everything newer."""

import math
from typing import cast

import jax.numpy as jnp
import numpy as np

from jax_attn._backends import mod_operands
from jax_attn._backends.cuda import mods, schedule, sm80_sparse, sm80_sparse_tiles, sm80_tiles, source
from jax_attn._backends.cuda.binding import strided
from jax_attn._backends.cuda.family import Family, KernelSpec
from jax_attn._backends.cuda.launches import BackwardLaunch, DerivativeLaunch, ForwardLaunch, GradientLaunch
from jax_attn._backends.cuda.parameters import NullPointer, SmallArray, Strided
from jax_attn._backends.cuda.source import Source
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._backends.kernel_options import KERNEL_OPTIONS, SPARSE_OPTIONS, sparse_refusals
from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program import derivatives, lowering
from jax_attn._problem import Arrays, Operand, Pass, Problem
from jax_attn._problem.derivatives import T_LOG_SUM_EXP, T_OUTPUT
from jax_attn._problem.operands import INPUTS
from jax_attn._problem.passes import BackwardPass, ForwardPass
from jax_attn._problem.scores import BIAS, SCALES, SLOPES
from jax_attn._problem.sparse import ENTRY_WEIGHTS, ChosenKeys, EntryWeights


def _forward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    launch = ForwardLaunch(problem, arrays, tiles)
    merging_blocks = min(ceil_div(launch.merging_warps, tiles.threads // 32), launch.work_tiles)
    results = launch.finish(Source("sm80", "forward"), launch.work_tiles + merging_blocks)
    if problem.config.find(EntryWeights):
        results[ENTRY_WEIGHTS] = sm80_sparse.entry_weights(problem, arrays | results, tiles)
    return results


def _tangent(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    (direction,) = problem.config.directions
    has_tangent = {each.name: each in direction.primals for each in (*INPUTS, BIAS, SCALES, SLOPES)}
    score = ["score"] * derivatives.score_depends_on(problem.config, direction.primals)
    mod_tangents = [
        derivatives.tangents(function.program, ((*(each.name for each in direction.primals), *score),))
        for function in problem.config.find_all(ScoreMod)
    ]
    launch = DerivativeLaunch(problem, arrays, tiles, *mod_tangents)
    for operand in (*INPUTS, BIAS):
        tangent, primal = operand.tangent(), launch.tensor(operand.name)
        pointer, x = Strided(NullPointer(primal.data.dtype), **primal.strides), arrays.get(tangent)
        if x is not None:
            pointer = strided(launch.plan.input(x)) if operand == BIAS else launch.input_tensor(x)
        examples = NullPointer(np.int32) if x is None else SmallArray(problem.examples_of(tangent))
        launch.parameters |= {tangent.name: pointer, f"{tangent.name}_examples": examples}
    for tangent in (SCALES.tangent(), SLOPES.tangent()):
        launch.parameters[tangent.name] = SmallArray(arrays[tangent]) if tangent in arrays else NullPointer(np.float32)
    batch, heads, queries = problem.batch, problem.heads, problem.query_length
    launch.parameters |= {
        "t_output": launch.output_tensor(batch, queries, heads, problem.value_dim, np.float32),
        "t_log_sum_exp": launch.plan.output((batch, heads, queries)),
    }
    prelude = [source.constants("has_tangent", has_tangent), *(mods.tangent_source(problem, x) for x in mod_tangents)]
    blocks = launch.set_schedule(heads, tiles.query_tiles(problem), schedule.forward(problem, tiles).section_heads)
    found = launch.run(Source("sm80", "tangent", prelude="\n".join(prelude)), blocks)
    return {T_OUTPUT: found["t_output"][..., : problem.value_dim], T_LOG_SUM_EXP: found["t_log_sum_exp"]}


def _backward(problem: Problem, arrays: Arrays, tiles: Tiles) -> Arrays:
    return BackwardLaunch(problem, arrays, tiles).finish(Source("sm80", "backward"))


def _bias_gradient(problem: Problem, arrays: Arrays, tiles: sm80_tiles.ScoreGradientTiles, wrt: Operand) -> Arrays:
    """The gradient with respect to `wrt`, which is `BIAS` or `SLOPES`."""
    is_alibi = wrt == SLOPES
    per_query = not is_alibi and problem.shapes[BIAS].shape[-2] > 1

    # The gradient's batch axes and heads. Blocks sum over those of size 1; see sm80/bias_gradient.cu.
    *bias_batch, bias_heads = problem.shapes[BIAS].shape[:-2] if per_query else (*problem.batch_shape(), problem.heads)
    rows = problem.query_length if per_query else tiles.scores.rows
    examples = jnp.arange(problem.batch, dtype=jnp.int32).reshape(problem.batch_shape())
    shared_axes_last = sorted(range(examples.ndim), key=lambda axis: bias_batch[axis] == 1)
    examples = examples.transpose(shared_axes_last).reshape(math.prod(bias_batch), -1)  # A row for each block.

    launch = GradientLaunch(problem, arrays, tiles)
    launch.parameters |= {
        "block_examples": launch.plan.input(examples),
        "examples_per_block": np.int32(examples.shape[1]),
        "heads_per_block": np.int32(problem.heads // bias_heads),
        "d_bias": strided(launch.plan.output((len(examples), bias_heads, rows, problem.key_length))),
    }
    blocks = len(examples) * bias_heads * (tiles.query_tiles(problem) if per_query else 1) * tiles.key_tiles(problem)
    file = Source("sm80", "bias_gradient", prelude=source.constants("is_alibi", is_alibi))
    sums = launch.run(file, blocks)["d_bias"]
    return {wrt.gradient: sums.sum(axis=(2, 3)) if is_alibi else sums}


def _function_gradient(problem: Problem, arrays: Arrays, tiles: Tiles, wrt: tuple[Operand, ...]) -> Arrays:
    sums = {}
    function, names = problem.config.find(ScoreMod), tuple(operand.name for operand in wrt)
    if function and (learned := (program := lowering.backward(function.program, names)).accumulated_operands()):
        launch = GradientLaunch(problem, arrays, tiles, program)
        for name in learned:
            launch.parameters[f"d_{name}"] = mods.gradient_accumulator(problem, tiles, launch.tensor(name), launch.plan)
        file = Source("sm80", "function_gradient", prelude=mods.gradient_source(problem, program))
        found = launch.run(file, problem.batch * problem.heads * tiles.key_tiles(problem))
        sums = {function.operands_by_name[name]: mods.reduce_accumulator(found[f"d_{name}"]) for name in learned}
    return mod_operands.gradients(problem, arrays, wrt, sums, mods.padding(problem, tiles))


class Sm80(Family):
    name = "cuda_sm80"
    options = KERNEL_OPTIONS + SPARSE_OPTIONS
    widest = (576, 512)
    is_batch_invariant = True  # Only this family reads every kind of cache, so it alone can match their decoding.
    forward_kernel = KernelSpec("mma.sync", _forward, sm80_tiles.forward, sm80_tiles.forward_fits)
    backward_kernel = KernelSpec(
        "mma.sync", _backward, sm80_tiles.backward, sm80_tiles.backward_fits, divides_groups=True
    )
    tangent_kernel = KernelSpec("mma.sync", _tangent, sm80_tiles.tangent, sm80_tiles.tangent_fits)
    bias_gradient_kernel = KernelSpec(
        "mma.sync", _bias_gradient, sm80_tiles.bias_gradient, sm80_tiles.score_gradient_fits
    )
    function_gradient_kernel = KernelSpec(
        "mma.sync", _function_gradient, sm80_tiles.function_gradient, sm80_tiles.score_gradient_fits
    )
    sparse_forward_kernel = KernelSpec("mma.sync", _forward, sm80_sparse_tiles.forward, sm80_tiles.forward_fits)
    sparse_backward_kernel = KernelSpec(
        "mma.sync", sm80_sparse.backward, sm80_sparse_tiles.backward, sm80_sparse_tiles.backward_fits
    )

    def kernel_for(self, problem: Problem, pass_: Pass) -> KernelSpec[Tiles]:
        if not problem.config.find(ChosenKeys):
            return super().kernel_for(problem, pass_)
        kernel = self.sparse_forward_kernel if isinstance(pass_, ForwardPass) else self.sparse_backward_kernel
        return cast(KernelSpec[Tiles], kernel)

    def limits(self, problem: Problem, pass_: Pass) -> list[str]:
        return sparse_refusals(problem.config) or super().limits(problem, pass_)

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        lines = super().describe(problem, pass_)
        if isinstance(pass_, ForwardPass) and problem.config.find(EntryWeights):
            lines.append("the entries' weights take a second kernel, which gathers the keys again")
        if isinstance(pass_, BackwardPass) and problem.config.find(ChosenKeys):
            is_fixed_point = problem.config.reproducible
            how = "in fixed point, after a first run that finds their scales" if is_fixed_point else "in float32"
            lines.append(f"the gradients of keys and values are summed by atomic additions, {how}")
        return lines

    def sums_shared_keys(self, problem: Problem) -> bool:
        return problem.config.find(ChosenKeys) is not None
