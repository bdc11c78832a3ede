"""The `cuda_sm90` family: TMA and wgmma kernels, for Hopper."""

import math

import jax.numpy as jnp

from jax_attn._backends.cuda import gpus, sm80_tiles, sm90_tiles, wgmma
from jax_attn._backends.cuda.family import Family, KernelSpec
from jax_attn._backends.cuda.launches import BackwardLaunch, ForwardLaunch
from jax_attn._backends.cuda.parameters import TensorMap
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.source import Source
from jax_attn._problem import Arrays, Pass, Problem
from jax_attn._problem.storage import Storage


def _source(problem: Problem, stem: str) -> Source:
    return Source("sm90", stem, "sm_90a", wgmma.declare(problem.dtype))


def _forward(problem: Problem, arrays: Arrays, tiles: sm90_tiles.ForwardTiles) -> Arrays:
    launch = ForwardLaunch(problem, arrays, tiles)
    launch.parameters["work_counter"] = launch.counter()
    launch.add_tensor_map("query", tiles.queries, tiles.head_dim, tiles.packed_heads)
    launch.add_tensor_map("key", tiles.keys, tiles.head_dim)
    launch.add_tensor_map("value", tiles.keys, tiles.value_dim)
    launch.add_tensor_map("output", 16, tiles.value_dim)
    return launch.finish(_source(problem, "forward"), min(launch.work_tiles, gpus.gpu_of(problem).multiprocessors))


def _backward(problem: Problem, arrays: Arrays, tiles: sm90_tiles.BackwardTiles) -> Arrays:
    launch = BackwardLaunch(problem, arrays, tiles)
    launch.add_tensor_map("query", tiles.queries, tiles.head_dim)
    launch.add_tensor_map("value", tiles.keys, tiles.value_dim)
    launch.add_tensor_map("d_output", tiles.queries, tiles.value_dim)

    dims = (*launch.d_query.shape[:1:-1], problem.batch * problem.heads)
    strides = [4 * math.prod(dims[:axis]) for axis in (1, 2, 3)]
    box = (dims[0], tiles.head_dim // 8, tiles.queries // 16, 1)
    launch.parameters["d_query_map"] = TensorMap(launch.d_query, dims=dims, strides=strides, box=box, swizzle=0)

    # K's panels must divide the columns of dQ that one GEMM computes.
    if isinstance(tiles, sm90_tiles.WideTiles):
        launch.add_tensor_map("key", tiles.keys, tiles.head_dim // 2 // tiles.query_gradient_slices)
        return launch.finish(_source(problem, "backward_wide"))
    launch.add_tensor_map("key", tiles.keys, tiles.head_dim * tiles.queries // 128)
    launch.add_tensor_map("d_key", 16, tiles.head_dim)
    launch.add_tensor_map("d_value", 16, tiles.value_dim)
    return launch.finish(_source(problem, "backward"))


class Sm90(Family):
    name = "cuda_sm90"
    widest = (256, 256)
    forward_kernel = KernelSpec("wgmma", _forward, sm90_tiles.forward, sm90_tiles.forward_fits)
    backward_kernel = KernelSpec("wgmma", _backward, sm90_tiles.backward, sm90_tiles.backward_fits, divides_groups=True)
    tangent_kernel = Sm80.tangent_kernel
    bias_gradient_kernel = Sm80.bias_gradient_kernel
    function_gradient_kernel = Sm80.function_gradient_kernel

    def limits(self, problem: Problem, pass_: Pass) -> list[str]:
        if problem.target.capability != 90:
            return [f"wgmma exists only on Hopper (sm_90), and this is sm_{problem.target.capability}"]
        if problem.dtype == jnp.float32:
            return ["wgmma cannot transpose 32-bit operands, so these kernels take only bfloat16 and float16"]
        if problem.config.find(Storage):
            return ["only cuda_sm80 reads paged, quantised and stacked caches"]
        return super().limits(problem, pass_)

    def drawbacks(self, problem: Problem) -> list[str]:
        if problem.query_length > sm80_tiles.SHORT:
            return []
        return [f"up to {sm80_tiles.SHORT} queries leave most of a tile empty, where cuda_sm80 packs heads into it"]
