"""The `cuda_sm90` family: TMA and wgmma kernels, for Hopper."""

import jax.numpy as jnp
import numpy as np

from jax_attn._backends.cuda import gpus, sm80, sm80_tiles, sm90_tiles
from jax_attn._backends.cuda.launches import BackwardLaunch, ForwardLaunch
from jax_attn._problem.problem import Forward, Gradients, Operands, Problem, Upstream


def refusals(problem: Problem) -> list[str]:
    if problem.target.capability != 90:
        return [f"wgmma exists only on Hopper (sm_90), and this is sm_{problem.target.capability}"]
    reasons = gpus.refusals(problem)
    if problem.dtype == jnp.float32:
        reasons.append("wgmma cannot transpose 32-bit operands, so these kernels take only bfloat16 and float16")
    if not reasons and problem.query_length <= sm80_tiles.SHORT and problem.config.implementation != "cuda_sm90":
        reasons.append(
            f"up to {sm80_tiles.SHORT} queries would leave most of a tile empty, where cuda_sm80 folds heads into it"
        )
    return reasons


def describe(problem: Problem) -> list[str]:
    tiles, splits = sm90_tiles.forward(problem)
    return [
        f"forward: wgmma, {tiles}" + (f", keys split {splits} ways" if splits > 1 else ""),
        f"backward: wgmma, {sm90_tiles.backward(problem)}",
        *sm80.describe_rest(problem),
    ]


def forward(problem: Problem, operands: Operands) -> Forward:
    tiles, splits = sm90_tiles.forward(problem)
    launch = ForwardLaunch(problem, operands, tiles, splits)
    launch.parameters |= {"jobs": np.uint32(launch.blocks), "jobs_drawn": launch.output((1,), np.uint32, zeroed=True)}
    launch.add_map("query", tiles.queries, tiles.head_dim)
    launch.add_map("key", tiles.keys, tiles.head_dim)
    launch.add_map("value", tiles.keys, tiles.value_dim)
    launch.add_map("output", 16, tiles.value_dim)
    return launch.finish("sm90_forward", min(launch.blocks, gpus.gpu_of(problem).multiprocessors))


def backward(problem: Problem, operands: Operands, upstream: Upstream, bias_gradient: bool) -> Gradients:
    tiles = sm90_tiles.backward(problem)
    queries, keys = tiles.queries, tiles.keys
    d_query_share = tiles.share(queries, tiles.head_dim)
    d_key_share, d_value_share = tiles.share(keys, tiles.head_dim), tiles.share(keys, tiles.value_dim)

    # An input's panels are those of the gradient that is made from it.
    launch = BackwardLaunch(problem, operands, upstream, tiles)
    launch.add_map("query", queries, d_key_share)
    launch.add_map("key", keys, d_query_share)
    launch.add_map("value", keys, tiles.value_dim)
    launch.add_map("d_output", queries, d_value_share)
    launch.add_map("d_query", queries, d_query_share)
    launch.add_map("d_key", 16, d_key_share)
    launch.add_map("d_value", 16, d_value_share)
    gradients = launch.finish("sm90_backward")
    return gradients._replace(bias=sm80.differentiate_bias(problem, operands, upstream) if bias_gradient else None)
