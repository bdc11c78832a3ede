"""Runs a prepared call as one program, and turns the forward pass's results into what the user asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_attn._core import primitive
from jax_attn._core.sharding import explicit
from jax_attn._problem import Arrays, Config, Layout, MeshAxes, meshes, rows
from jax_attn._problem.operands import OUTPUT, QUERY, ROW_MAX, ROW_SUM
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.softmax import MAX_LOGIT, BatchInvariant
from jax_attn._problem.sparse import ENTRY_WEIGHTS, INDICES, ChosenKeys
from jax_attn._problem.storage import Storage

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
AttentionResult = Array | tuple[Array, ...]
"""What attention returns: the output, or a tuple of the output and what the `return_*` flags ask for."""


def as_one_program(static_arguments: int) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """`jit`, also under `disable_jit`. JAX's debuggers then see only the results, and no -inf on the way to them."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        jitted = jax.jit(function, static_argnums=range(static_arguments), inline=True)
        return cast(Callable[Parameters, Result], jax.disable_jit(False)(jitted))

    return decorate


@dataclass(frozen=True)
class OutputSpec:
    """Which results a public function returns, and in which shape."""

    layout: Layout
    returns_log_sum_exp: bool
    added_axes: int = 0  # How many axes were added to the user's query, which the results lose again.

    def format(self, results: Arrays, dtype: DTypeLike, ring_axes: MeshAxes = ()) -> AttentionResult:
        """`results` are those of a forward pass. In a ring, the largest scores are taken over its devices too."""
        added = range(self.layout.batch_axis, self.layout.batch_axis + self.added_axes)
        returned = [results[OUTPUT].astype(dtype).squeeze(added)]
        if self.returns_log_sum_exp:
            returned.append(self.layout.from_rows(rows.log_sum_exp(results[ROW_MAX], results[ROW_SUM])).squeeze(added))
        if MAX_LOGIT in results:
            per_head = jax.lax.stop_gradient(results[MAX_LOGIT]).max(axis=-1, initial=-jnp.inf)
            returned.append(jax.lax.pmax(per_head, ring_axes).squeeze(range(min(self.added_axes, per_head.ndim - 1))))
        if ENTRY_WEIGHTS in results:
            returned.append(jax.lax.stop_gradient(results[ENTRY_WEIGHTS]).squeeze(added))
        return tuple(returned) if len(returned) > 1 else returned[0]


@as_one_program(static_arguments=2)
@jax.named_scope("jax_attn")
def run_call(config: Config, output_spec: OutputSpec, arrays: Arrays) -> AttentionResult:
    if config.implementation == "xla" and not any(map(config.find, (Storage, BatchInvariant, ChosenKeys))):
        # JAX then differentiates the definition itself.
        results = explicit.reference_forward(config, arrays)
    else:
        results = primitive.run(config, FORWARD, meshes.varying_alike(arrays))
    if ENTRY_WEIGHTS in results and arrays[INDICES].shape[config.layout.head_axis] == 1:  # All heads share a list.
        results[ENTRY_WEIGHTS] = results[ENTRY_WEIGHTS].sum(config.layout.head_axis, keepdims=True)
    return output_spec.format(results, arrays[QUERY].dtype)
