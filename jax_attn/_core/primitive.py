"""Attention as a JAX primitive, with its abstract evaluation, batching and lowering rules.

`attention_p` stands for one whole pass: forward, tangent, backward, or one of `top_keys`. It lowers to `per_device_p`
on each device's shard, and that lowers to an implementation. A `Signature` says which array is which and what its axes
mean, so no rule here knows any option.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir, xla

from jax_attn._core import choice, device_pass, ranking, same_program
from jax_attn._core.sharding import explicit, partitioning
from jax_attn._core.verification import first_use
from jax_attn._problem import Arrays, Config, Operand, Pass, Runner, Signature, meshes
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, ROW_SUM, accumulation_dtype
from jax_attn._problem.passes import BackwardPass, Composite, TangentPass, TopKeysPass


def run(config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
    """The `Runner` that works under every JAX transformation, and on any mesh."""
    return _bind(attention_p, config, pass_, arrays)


def wrapping(composite: Composite | None) -> Runner:
    """Wraps a runner that is built from `run` in one primitive, so that it gets the same rules. None gives `run`."""
    return functools.partial(_bind, attention_p, composite=composite)


def _bind(
    primitive: Primitive, config: Config, pass_: Pass, arrays: Arrays, composite: Composite | None = None
) -> Arrays:
    signature = Signature(config, pass_, tuple(arrays), composite)
    return dict(zip(signature.outputs, primitive.bind(*arrays.values(), signature=signature), strict=True))


def _abstract_eval(*avals: ShapedArray, signature: Signature) -> list[ShapedArray]:
    inputs = dict(zip(signature.inputs, avals, strict=True))
    if isinstance(signature.pass_, BackwardPass):
        return [inputs[operand].update(weak_type=False) for operand in signature.pass_.wrt]
    if KEY.gradient in signature.outputs:  # Of `top_keys`.
        return [inputs[KEY].update(dtype=accumulation_dtype(inputs[KEY].dtype), weak_type=False)]
    if isinstance(signature.pass_, TopKeysPass):
        return list(explicit.forward_avals(signature.config, inputs, signature.outputs).values())
    results = explicit.forward_avals(signature.config, inputs)
    if isinstance(signature.pass_, TangentPass):
        return [results[OUTPUT].update(dtype=inputs.get(OUTPUT, inputs[ROW_SUM]).dtype), results[ROW_SUM]]
    return list(results.values())


def _batch(
    axis: Any, arrays: Sequence[Array], mapped: Sequence[int | None], *, signature: Signature
) -> tuple[list[Array], Sequence[int | None]]:
    """The mapped axis becomes one more batch axis. An unmapped operand gets size 1 there, and is not copied."""
    if all(dim is None for dim in mapped):
        return attention_p.bind(*arrays, signature=signature), [None] * len(signature.outputs)
    config, outputs = signature.config, signature.outputs
    shareable = set(config.operands) - {QUERY}

    def with_axis(operand: Operand, x: Array, dim: int | None) -> Array:
        # Under `vmap(grad(...))` each example needs its own gradient, so such an operand cannot stay shared.
        if dim is None and operand in shareable and operand.gradient not in outputs:
            return jnp.expand_dims(x, config.axis_of(operand, "b"))
        x = batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        return jnp.moveaxis(x, 0, config.axis_of(operand, "b"))

    # With an `spmd_axis_name`, the mapped operands have just come to vary over one more mesh axis.
    batched = meshes.varying_alike(list(map(with_axis, signature.inputs, arrays, mapped)))
    return attention_p.bind(*batched, signature=signature), [config.axis_of(result, "b") for result in outputs]


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, signature: Signature) -> Sequence[ir.Value]:
    if "cuda" in (ctx.platforms or ctx.module_context.platforms):
        same_program.require_alike_hosts(signature.config)
    on_one_device = signature.composite or functools.partial(_bind, per_device_p)
    return partitioning.lower(ctx, values, signature, wrapping(signature.composite), on_one_device)


def lowering_for(platform: str | None) -> Callable[..., Sequence[ir.Value]]:
    """`per_device_p`'s rule, which chooses and calls an implementation, for one platform or (None) for all others."""

    def rule(ctx: mlir.LoweringRuleContext, *values: ir.Value, signature: Signature) -> Sequence[ir.Value]:
        others = [name for name in ctx.platforms or ctx.module_context.platforms if name not in ("cpu", "cuda")]
        target = choice.target_of(platform or others[0], signature.config)
        runner_for = ranking.runner_for if isinstance(signature.pass_, TopKeysPass) else device_pass.runner_for
        runner = runner_for(target, first_use.gate_for(target, signature.config))
        with meshes.keeping_float64(meshes.input_avals(ctx)):
            return mlir.lower_fun(signature.flat(runner))(ctx, *values)

    return rule


# Its JVP and transpose rules are in autodiff.py.
attention_p = Primitive("jax_attn")
attention_p.multiple_results = True
attention_p.def_abstract_eval(_abstract_eval)
attention_p.def_impl(functools.partial(xla.apply_primitive, attention_p))
batching.fancy_primitive_batchers[attention_p] = _batch
mlir.register_lowering(attention_p, _lower)

# It exists only during lowering, and its operands carry no trace of a mesh.
per_device_p = Primitive("jax_attn_per_device")
per_device_p.multiple_results = True
per_device_p.def_abstract_eval(_abstract_eval)
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(per_device_p, lowering_for(_platform), platform=_platform)
