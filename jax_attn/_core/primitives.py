"""Attention as JAX primitives, with their batching and lowering rules.

`attention_p` stands for a whole pass, forward or backward. It lowers to `per_device_p` on each device's share, and that
lowers to an implementation. A `Signature` names the arrays that go in and come out, and `AXES` says what their axes
mean, so no rule here knows any option.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_attn._core import choice, passes
from jax_attn._core.passes import Arrays
from jax_attn._problem.problem import Config, Forward, axes_of
from jax_attn._problem.signature import Signature
from jax_attn._sharding import auto, explicit, jax_internals
from jax_attn._sharding.meshes import NO_MESH, mesh_of


def forward(config: Config, arrays: Arrays) -> Forward:
    """See `passes.forward`."""
    return Forward(**_bind(attention_p, config, Forward._fields, arrays))


def backward(config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    """See `passes.backward`."""
    return _bind(attention_p, config, wanted, arrays)


def _bind(primitive: Primitive, config: Config, outputs: tuple[str, ...], arrays: Arrays) -> Arrays:
    results = primitive.bind(*arrays.values(), signature=Signature(config, tuple(arrays), outputs))
    return dict(zip(outputs, results, strict=True))


def _result_types(*avals: Any, signature: Signature) -> list[Any]:
    types = dict(zip(signature.inputs, avals, strict=True))
    if signature.is_forward:
        return explicit.forward_types(signature.config, types)
    return [types[name.removeprefix("d_")].update(weak_type=False) for name in signature.outputs]


@functools.partial(jax.jit, static_argnames="signature")
def _jitted(*arrays: Array, signature: Signature) -> list[Array]:
    return attention_p.bind(*arrays, signature=signature)


def _eager(*arrays: Array, signature: Signature) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(*arrays, signature=signature)


def _batch(axis: Any, arrays: Sequence[Array], mapped: Sequence[int | None], *, signature: Signature) -> Any:
    """The mapped axis becomes one more batch axis."""
    if all(dim is None for dim in mapped):
        return attention_p.bind(*arrays, signature=signature), [None] * len(signature.outputs)

    def position(name: str) -> int:
        return axes_of(name, signature.config).index("b")

    def with_axis(name: str, x: Array, dim: int | None) -> Array:
        # A shared bias stays shared, unless each example is owed a gradient of its own.
        if dim is None and name in ("bias", "mask") and f"d_{name}" not in signature.outputs:
            return x[None]
        return jnp.moveaxis(batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis), 0, position(name))

    results = attention_p.bind(*map(with_axis, signature.inputs, arrays, mapped), signature=signature)
    return results, [position(name) for name in signature.outputs]


def _no_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "The fused kernels have first derivatives in reverse mode only. "
        "For second or forward-mode derivatives, pass `implementation='xla'`."
    )


def _partition(ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature) -> Any:
    """Divides a pass over the Explicit mesh axes, then over the Auto ones. `shard_map` has done the Manual ones."""
    config, outputs = signature.config, signature.outputs
    if mesh_of(*ctx.avals_in).explicit_axes:
        return explicit.lower(ctx, values, signature, functools.partial(_bind, attention_p, config, outputs))
    sizes, manual = jax_internals.devices_and_manual_axes(ctx)
    if math.prod(size for axis, size in sizes.items() if axis not in manual) > 1:
        return auto.lower(ctx, values, signature, functools.partial(_bind, per_device_p, config, outputs))
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return mlir.lower_fun(per_device_p.bind)(auto.without_shardings(ctx), *values, signature=signature)


def lowering_for(platform: str | None) -> Callable[..., Any]:
    """`per_device_p`'s rule, which chooses and calls an implementation, for one platform or (None) for all others."""

    def rule(ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature) -> Any:
        config = signature.config
        others = [name for name in ctx.platforms or ctx.module_context.platforms if name not in ("cpu", "cuda")]
        target = choice.target_of(platform or others[0], config)

        def run(*arrays: Array) -> list[Array]:
            named = dict(zip(signature.inputs, arrays, strict=True))
            if signature.is_forward:
                results = passes.forward(config, target, named)
            else:
                results = passes.backward(config, target, named, signature.outputs)
            return [results[name] for name in signature.outputs]

        return mlir.lower_fun(run, multiple_results=True)(ctx, *values)

    return rule


attention_p = Primitive("jax_attn")
attention_p.multiple_results = True
attention_p.def_abstract_eval(_result_types)
attention_p.def_impl(_eager)
batching.fancy_primitive_batchers[attention_p] = _batch
ad.primitive_jvps[attention_p] = _no_derivative
mlir.register_lowering(attention_p, _partition)

# It exists only during lowering, and its operands carry no trace of a mesh.
per_device_p = Primitive("jax_attn_per_device")
per_device_p.multiple_results = True
per_device_p.def_abstract_eval(_result_types)
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(per_device_p, lowering_for(_platform), platform=_platform)
