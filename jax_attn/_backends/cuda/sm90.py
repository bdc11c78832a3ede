"""The `cuda_sm90` family: TMA and wgmma kernels, for Hopper."""

import jax.numpy as jnp
import numpy as np

from jax_attn._backends.cuda import gpus, sm80_tiles, sm90_tiles, wgmma
from jax_attn._backends.cuda.family import Family, KernelSpec
from jax_attn._backends.cuda.launches import BackwardLaunch, ForwardLaunch
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.source import Source
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem


def _source(stem: str) -> Source:
    return Source("sm90", stem, "sm_90a", wgmma.declare)


def _forward(problem: Problem, arrays: Arrays, tiles: sm90_tiles.ForwardTiles) -> Arrays:
    launch = ForwardLaunch(problem, arrays, tiles)
    launch.parameters |= {"jobs": np.uint32(launch.blocks), "jobs_drawn": launch.output((1,), np.uint32, zeroed=True)}
    launch.add_map("query", tiles.queries, tiles.head_dim)
    launch.add_map("key", tiles.keys, tiles.head_dim)
    launch.add_map("value", tiles.keys, tiles.value_dim)
    launch.add_map("output", 16, tiles.value_dim)
    return launch.finish(_source("forward"), min(launch.blocks, gpus.gpu_of(problem).multiprocessors))


def _backward(problem: Problem, arrays: Arrays, tiles: sm90_tiles.BackwardTiles) -> Arrays:
    queries, keys = tiles.queries, tiles.keys
    d_query_columns = tiles.warpgroup_columns(queries, tiles.head_dim)
    d_key_columns = tiles.warpgroup_columns(keys, tiles.head_dim)
    d_value_columns = tiles.warpgroup_columns(keys, tiles.value_dim)

    # An input's panels are those of the gradient that is made from it.
    launch = BackwardLaunch(problem, arrays, tiles)
    launch.add_map("query", queries, d_key_columns)
    launch.add_map("key", keys, d_query_columns)
    launch.add_map("value", keys, tiles.value_dim)
    launch.add_map("d_output", queries, d_value_columns)
    launch.add_map("d_query", queries, d_query_columns)
    launch.add_map("d_key", 16, d_key_columns)
    launch.add_map("d_value", 16, d_value_columns)
    return launch.finish(_source("backward"))


class Sm90(Family):
    name = "cuda_sm90"
    forward_kernel = KernelSpec("wgmma", _forward, sm90_tiles.forward)
    backward_kernel = KernelSpec("wgmma", _backward, sm90_tiles.backward, sm90_tiles.backward_fits)
    bias_gradient_kernel = Sm80.bias_gradient_kernel

    def refusals(self, problem: Problem) -> list[str]:
        if problem.target.capability != 90:
            return [f"wgmma exists only on Hopper (sm_90), and this is sm_{problem.target.capability}"]
        reasons = super().refusals(problem)
        if problem.dtype == jnp.float32:
            reasons.append("wgmma cannot transpose 32-bit operands, so these kernels take only bfloat16 and float16")
        return reasons

    def drawbacks(self, problem: Problem) -> list[str]:
        if problem.query_length > sm80_tiles.SHORT:
            return []
        return [f"up to {sm80_tiles.SHORT} queries leave most of a tile empty, where cuda_sm80 packs heads into it"]
