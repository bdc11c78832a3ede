"""Runs a pass of `top_keys` on one device: handles empty inputs, and chooses an implementation."""

import jax
import jax.numpy as jnp

from jax_attn._backends import ranking
from jax_attn._core import device_pass
from jax_attn._problem import Arrays, Config, Pass, Problem, Runner, Target
from jax_attn._problem.operands import QUERY
from jax_attn._problem.passes import RankingPass
from jax_attn._problem.ranking import BEST_KEYS, BEST_SCORES

_FILLERS = {BEST_KEYS: -1, BEST_SCORES: -jnp.inf}


def runner_for(target: Target) -> Runner:
    def run(config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
        shapes = {result: config.full_shape(result, arrays) for result in pass_.results(config)}
        if 0 in config.sizes(arrays).values():
            dtype = arrays[QUERY].dtype
            return {x: jnp.full(shapes[x], _FILLERS.get(x, 0), config.result_dtype(x, dtype)) for x in shapes}
        problem = Problem.create(config, target, arrays)
        run = ranking.rank_in_chunks if isinstance(pass_, RankingPass) else ranking.factor_gradient_in_chunks
        with jax.named_scope(pass_.name):
            found = run(problem, device_pass.flatten_batch(config, arrays))
        return {result: found[result].reshape(shape) for result, shape in shapes.items()}

    return run
