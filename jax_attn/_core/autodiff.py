"""Ties the backward pass to the forward pass, and names what is worth keeping between them."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_attn._core import primitives
from jax_attn._core.passes import Arrays
from jax_attn._problem.problem import DIFFERENTIABLE, Config, Forward, Operands
from jax_attn._sharding import meshes

_SAVED = "jax_attn"
_save_only_attention = jax.checkpoint_policies.save_only_these_names(_SAVED)


class Passes(Protocol):
    """The `primitives` module, or a ring that calls it block by block."""

    def forward(self, config: Config, arrays: Arrays) -> Forward: ...

    def backward(self, config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays: ...


def remat_policy(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps attention's output and row statistics, so its kernel is not run again.

    Use it as `jax.checkpoint(layer, policy=jax_attn.remat_policy)`, or join it with another policy by
    `jax.checkpoint_policies.save_from_both_policies`.
    """
    return _save_only_attention(primitive, *args, **params)


# Without `jit`, an eager `shard_map` would refuse a `custom_vjp` that takes symbolic zeros.
@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def attend(config: Config, operands: Operands, passes: Passes = primitives) -> tuple[Array, Array]:
    """The output, and the [*B,N,T] log-sum-exp."""
    arrays = {name: x for name, x in operands._asdict().items() if x is not None}
    return _attend(passes, config, meshes.varying_alike(arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(passes: Passes, config: Config, arrays: Arrays) -> tuple[Array, Array]:
    result = passes.forward(config, arrays)
    return result.output, result.row_max + result.log_sum


def _attend_forward(
    passes: Passes, config: Config, primals: dict[str, CustomVJPPrimal]
) -> tuple[tuple[Array, Array], Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    result = Forward(*(checkpoint_name(x, _SAVED) for x in passes.forward(config, arrays)))
    # Residuals must be arrays, so the names travel as the keys of a dictionary with no leaves.
    wanted = {f"d_{name}": None for name in DIFFERENTIABLE if name in primals and primals[name].perturbed}
    return (result.output, result.row_max + result.log_sum), (arrays, result, wanted)


def _attend_backward(
    passes: Passes, config: Config, residuals: Any, cotangents: tuple[Any, Any]
) -> tuple[dict[str, Array | None]]:
    arrays, result, wanted = residuals
    d_output, d_log_sum_exp = cotangents
    upstream = {"d_output": jnp.zeros_like(result.output) if isinstance(d_output, SymbolicZero) else d_output}
    if not isinstance(d_log_sum_exp, SymbolicZero):
        upstream["d_log_sum_exp"] = d_log_sum_exp
    gradients = passes.backward(config, arrays | result._asdict() | upstream, tuple(wanted))
    return ({name: gradients.get(f"d_{name}") for name in arrays},)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
