"""The reference of verification, `check`, `tune` and the benchmark: the definition in plain JAX, on widened inputs.

It shares no code with any kernel. The tests hold it, in turn, to a definition of their own in NumPy.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_attn._core import device_pass
from jax_attn._problem import Arrays, Operand, Pass, Problem, Target
from jax_attn._problem.derivatives import Tangents
from jax_attn._problem.operands import RESULTS, ROW_MAX, ROW_SUM
from jax_attn._problem.passes import FORWARD, BackwardPass, ForwardPass, TangentPass
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import QUANTISED_DTYPES

Tree = TypeVar("Tree")

IMPLEMENTATION: Final = "xla"
_MAX_SCORES_AT_ONCE = 2**25  # With more, the same definition is applied a block at a time.


def device() -> jax.Device:
    """The device for small inputs: the CPU, unless JAX_PLATFORMS leaves none."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def in_float64(function: Callable[..., Tree], *arguments: object) -> Tree:
    """Runs `function` on small host arrays, widened to float64. Its attention calls must name `IMPLEMENTATION`."""
    with jax.enable_x64(), jax.default_device(device()):
        return jax.device_get(function(*_widen(arguments, np.float64)))


def run_pass(problem: Problem, pass_: Pass, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Returns those of the forward pass's results that `pass_` takes, and the results of `pass_` itself.

    All are float32, which is the precision of every kernel's scores.
    """
    per_query = problem.heads * problem.key_length
    if chosen := problem.config.find(ChosenKeys):  # Each query also gets a copy of its keys.
        per_query = (problem.heads + problem.key_heads * problem.head_dim) * chosen.keys_per_query(problem.shapes)
    implementation = (
        IMPLEMENTATION if problem.batch * problem.query_length * per_query <= _MAX_SCORES_AT_ONCE else "blockwise"
    )
    config = replace(problem.config, precision="highest", implementation=implementation, winners=(), watcher=None)
    config = config.without(BatchInvariant)  # It concerns only the rounding.
    run, arrays = device_pass.runner_for(Target(problem.target.platform)), _widen(arrays, np.float32)

    plain = config.without(Tangents)
    results = run(plain, FORWARD, {operand: arrays[operand] for operand in plain.operands})
    if isinstance(pass_, ForwardPass):
        return {}, results
    forward_results = {operand: results[operand] for operand in forward_results_for(pass_)}
    return forward_results, run(config, pass_, arrays | forward_results)


def forward_results_for(pass_: Pass) -> tuple[Operand, ...]:
    """The forward pass's results that this pass's kernel takes."""
    return RESULTS if isinstance(pass_, BackwardPass) else (ROW_MAX, ROW_SUM) if isinstance(pass_, TangentPass) else ()


def _widen(tree: Tree, dtype: DTypeLike) -> Tree:
    def cast(x: Any) -> object:
        is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(dtype) if is_float and x.dtype not in QUANTISED_DTYPES else x

    return jax.tree.map(cast, tree)
