"""The `cuda_sm90` family: TMA and wgmma kernels, for Hopper."""

import math

import jax.numpy as jnp

from jax_attn._backends.cuda import gpus, heuristics, kv_cache, sm80_tiles, sm90_tiles, wgmma
from jax_attn._backends.cuda.family import Family, KernelSpec
from jax_attn._backends.cuda.launches import BackwardLaunch, ForwardLaunch
from jax_attn._backends.cuda.parameters import TensorMap
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.source import Source
from jax_attn._problem import Arrays, Pass, Problem
from jax_attn._problem.masks import DenseMask, Segments
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.positions import Positions
from jax_attn._problem.storage import Latent, Storage


def _source(problem: Problem, stem: str) -> Source:
    return Source("sm90", stem, "sm_90a", wgmma.declare(problem.dtype))


def _forward(problem: Problem, arrays: Arrays, tiles: sm90_tiles.ForwardTiles) -> Arrays:
    launch = ForwardLaunch(problem, arrays, tiles)
    launch.parameters["work_counter"] = launch.counter()
    launch.add_tensor_map("query", tiles.queries, tiles.head_dim, tiles.packed_heads)
    for operand, columns in ((KEY, tiles.head_dim), (VALUE, tiles.value_dim)):
        if not problem.config.find(Storage):
            launch.add_tensor_map(operand.name, tiles.keys, columns)
        elif tiles.kv_by_tma:
            launch.parameters[f"{operand.name}_map"] = kv_cache.tensor_map(
                problem, operand, arrays[operand].shape, launch.tensor(operand.name), tiles.kv_box_rows, columns
            )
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
    widest = (576, 512)  # For a latent cache. See `limits`.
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
        if problem.config.find(Storage) and any(problem.shapes[x].dtype.itemsize > 2 for x in (KEY, VALUE)):
            return ["these kernels read no cache whose elements have more than 16 bits"]
        if reasons := gpus.refusals(problem):  # Sizes may be symbolic.
            return reasons
        if sm90_tiles.is_wide(problem) and not problem.config.find(Latent):
            dims = f"{problem.head_dim} and {problem.value_dim}"
            return [f"except for a latent cache, head dims go up to {sm90_tiles.DIMS[-1]}, and these are {dims}"]
        return super().limits(problem, pass_)

    def drawbacks(self, problem: Problem) -> list[str]:
        queries = heuristics.average_queries(problem)
        if queries > sm80_tiles.SHORT:
            return []
        if not problem.config.find(Storage):
            return [f"up to {sm80_tiles.SHORT} queries leave most of a tile empty, where cuda_sm80 packs heads into it"]
        if problem.query_length <= sm80_tiles.SHORT and any(map(problem.config.find, (Segments, Positions, DenseMask))):
            return ["in decoding, masks that are arrays would take launches of their own"]
        rows, tile = queries * problem.heads // problem.key_heads, 64 if sm90_tiles.is_wide(problem) else 128
        if rows >= tile:
            return []
        return [f"an average sequence fills {rows} of a tile's {tile} rows, and cuda_sm80 has smaller tiles"]
