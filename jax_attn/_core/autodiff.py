"""Ties the backward pass to the forward pass, and names what is worth keeping between them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jax_attn._core import primitives
from jax_attn._problem.config import Config
from jax_attn._problem.operands import RESULTS, Arrays
from jax_attn._problem.signature import Pass, Signature, forward, is_forward

_SAVED = "jax_attn"
_save_only_attention = jax.checkpoint_policies.save_only_these_names(_SAVED)


def remat_policy(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps attention's output and row statistics, so its kernel is not run again.

    Use it as `jax.checkpoint(layer, policy=jax_attn.remat_policy)`, or join it with another policy by
    `jax.checkpoint_policies.save_from_both_policies`.
    """
    return _save_only_attention(primitive, *args, **params)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(run: Pass, config: Config, arrays: Arrays) -> Arrays:
    """The forward pass of `run`, with its backward pass as the derivative. Only `output` and `row_sum` have one."""
    return forward(run, config, arrays)


def _forward_rule(run: Pass, config: Config, primals: dict[str, CustomVJPPrimal]) -> tuple[Arrays, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    results = {name: checkpoint_name(x, _SAVED) for name, x in forward(run, config, arrays).items()}
    # Residuals must be arrays, so the names travel as the keys of a dictionary with no leaves.
    wanted = {f"d_{name}": None for name, x in primals.items() if x.perturbed and config.operand(name).has_gradient}
    return results, (arrays, {name: results[name] for name, *_ in RESULTS}, wanted)


def _backward_rule(run: Pass, config: Config, residuals: Any, cotangents: Any) -> tuple[dict[str, Array | None]]:
    arrays, results, wanted = residuals
    d_output, d_row_sum = cotangents["output"], cotangents["row_sum"]
    if isinstance(d_output, SymbolicZero):
        d_output = jnp.zeros_like(results["output"])
    upstream = {"d_output": d_output.astype(arrays["query"].dtype)}
    if not isinstance(d_row_sum, SymbolicZero):
        upstream["d_log_sum_exp"] = d_row_sum * results["row_sum"]
    gradients = run(config, arrays | results | upstream, tuple(wanted))
    return ({name: gradients.get(f"d_{name}") for name in arrays},)


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, signature: Signature) -> tuple[list[Array], list[Any]]:
    """Enters the `custom_vjp` only now, when any `vmap` inside the derivative has already batched the primitive.

    JAX batches a `custom_vjp` by giving each example its own gradient of what they share, and adding those up later.
    """
    if not is_forward(signature.outputs):
        raise NotImplementedError(
            "The fused kernels have first derivatives in reverse mode only. "
            "For second or forward-mode derivatives, pass `implementation='xla'`."
        )
    arrays = dict(zip(signature.inputs, primals, strict=True))
    moving = {name: x for name, x in zip(signature.inputs, tangents, strict=True) if not isinstance(x, ad.Zero)}
    results, d_results = jax.jvp(
        lambda varied: _differentiable(signature.composite or primitives.run, signature.config, arrays | varied),
        ({name: arrays[name] for name in moving},),
        (moving,),
    )
    return [results[name] for name in signature.outputs], [d_results[name] for name in signature.outputs]


ad.primitive_jvps[primitives.attention_p] = _jvp
