"""Attention as JAX primitives, with their batching and lowering rules.

`attention_p` stands for a whole pass: forward, tangent or backward. It lowers to `per_device_p` on each device's shard,
and that lowers to an implementation. A `Signature` names the arrays that go in and come out and says what their axes
mean, so no rule here knows any option.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jax_attn._core import choice, passes, same_program
from jax_attn._core.sharding import explicit, partitioning
from jax_attn._core.verification import first_use
from jax_attn._problem import meshes
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays
from jax_attn._problem.signature import Composite, Pass, Signature, is_forward, is_tangent


def run(config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
    """The `Pass` that works under every transformation, and on any mesh."""
    return _bind(attention_p, config, arrays, outputs)


def wrapping(composite: Composite) -> Pass:
    """Makes one primitive of a pass that is built from `run`, so that it gets the same rules."""
    return functools.partial(_bind, attention_p, composite=composite)


def _bind(
    primitive: Primitive, config: Config, arrays: Arrays, outputs: tuple[str, ...], composite: Composite | None = None
) -> Arrays:
    results = primitive.bind(*arrays.values(), signature=Signature(config, tuple(arrays), outputs, composite))
    return dict(zip(outputs, results, strict=True))


def _result_types(*avals: Any, signature: Signature) -> list[Any]:
    types = dict(zip(signature.inputs, avals, strict=True))
    if is_forward(signature.outputs):
        results = explicit.forward_types(signature.config, types)
        return [results[name] for name in signature.outputs]
    if is_tangent(signature.outputs):
        results = explicit.forward_types(signature.config, types)
        dtype = types.get("output", types["row_sum"]).dtype
        results = {"t_output": results["output"].update(dtype=dtype), "t_log_sum_exp": results["row_sum"]}
        return [results[name] for name in signature.outputs]
    return [types[name.removeprefix("d_")].update(weak_type=False) for name in signature.outputs]


def _batch(axis: Any, arrays: Sequence[Array], mapped: Sequence[int | None], *, signature: Signature) -> Any:
    """The mapped axis becomes one more batch axis. An operand that is not mapped is shared along it."""
    if all(dim is None for dim in mapped):
        return attention_p.bind(*arrays, signature=signature), [None] * len(signature.outputs)
    config = signature.config
    shareable = {operand.name for operand in config.operands} - {"query"}

    def with_axis(name: str, x: Array, dim: int | None) -> Array:
        # Under `vmap(grad(...))` each example is owed a gradient of its own.
        if dim is None and name in shareable and f"d_{name}" not in signature.outputs:
            return jnp.expand_dims(x, config.axis_of(name, "b"))
        x = batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        return jnp.moveaxis(x, 0, config.axis_of(name, "b"))

    # With an `spmd_axis_name`, the mapped operands have just come to vary over one more mesh axis.
    batched = meshes.varying_alike(list(map(with_axis, signature.inputs, arrays, mapped)))
    results = attention_p.bind(*batched, signature=signature)
    return results, [config.axis_of(name, "b") for name in signature.outputs]


def _partition(ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature) -> Any:
    if "cuda" in (ctx.platforms or ctx.module_context.platforms):
        same_program.require_alike_hosts(signature.config)
    if signature.composite:
        return partitioning.lower(ctx, values, signature, wrapping(signature.composite), signature.composite)
    return partitioning.lower(ctx, values, signature, run, functools.partial(_bind, per_device_p))


def lowering_for(platform: str | None) -> Callable[..., Any]:
    """`per_device_p`'s rule, which chooses and calls an implementation, for one platform or (None) for all others."""

    def rule(ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature) -> Any:
        others = [name for name in ctx.platforms or ctx.module_context.platforms if name not in ("cpu", "cuda")]
        target = choice.target_of(platform or others[0], signature.config)
        gate = first_use.gate_for(target, signature.config)
        with meshes.keeping_float64(ctx.avals_in):
            return mlir.lower_fun(signature.positional(passes.on(target, gate)))(ctx, *values)

    return rule


# Its rules of derivation are in autodiff.py.
attention_p = Primitive("jax_attn")
attention_p.multiple_results = True
attention_p.def_abstract_eval(_result_types)
attention_p.def_impl(functools.partial(xla.apply_primitive, attention_p))
batching.fancy_primitive_batchers[attention_p] = _batch
mlir.register_lowering(attention_p, _partition)

# It exists only during lowering, and its operands carry no trace of a mesh.
per_device_p = Primitive("jax_attn_per_device")
per_device_p.multiple_results = True
per_device_p.def_abstract_eval(_result_types)
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(per_device_p, lowering_for(_platform), platform=_platform)
