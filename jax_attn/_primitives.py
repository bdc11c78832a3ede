"""Attention as a JAX primitive, with its batching and lowering rules.

One primitive serves both passes. Its `Signature` names the arrays that go in and come out, and `AXES` says what their
axes mean, so no rule here knows any option.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_attn import _choice, _passes
from jax_attn._passes import Arrays
from jax_attn._problem import Config, Forward, accumulation_dtype, axes_of


@dataclass(frozen=True)
class Signature:
    config: Config
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def is_forward(self) -> bool:
        return self.outputs == Forward._fields


def forward(config: Config, arrays: Arrays) -> Forward:
    """See `_passes.forward`."""
    return Forward(*attention_p.bind(*arrays.values(), signature=Signature(config, tuple(arrays), Forward._fields)))


def backward(config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    """See `_passes.backward`."""
    gradients = attention_p.bind(*arrays.values(), signature=Signature(config, tuple(arrays), wanted))
    return dict(zip(wanted, gradients, strict=True))


def _result_types(*avals: Any, signature: Signature) -> list[Any]:
    named = dict(zip(signature.inputs, avals, strict=True))
    if not signature.is_forward:
        return [named[name.removeprefix("d_")].update(weak_type=False) for name in signature.outputs]
    query = named["query"].update(weak_type=False)
    output = query.update(shape=(*query.shape[:-1], named["value"].shape[-1]))
    length = 0 if signature.config.time_major else query.ndim - 3
    order = [axis for axis in range(query.ndim - 1) if axis != length] + [length]
    statistic = query.update(
        shape=tuple(query.shape[axis] for axis in order),
        dtype=accumulation_dtype(query.dtype),
        sharding=query.sharding.update(spec=jax.P(*(query.sharding.spec[axis] for axis in order))),
    )
    return [output, statistic, statistic]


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


def lowering_for(platform: str | None) -> Callable[..., Any]:
    """The rule that chooses and calls an implementation, for one platform or (None) for all others."""

    def rule(ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature) -> Any:
        config = signature.config
        others = [name for name in ctx.platforms or ctx.module_context.platforms if name not in ("cpu", "cuda")]
        target = _choice.target_of(platform or others[0], config)

        def run(*arrays: Array) -> list[Array]:
            named = dict(zip(signature.inputs, arrays, strict=True))
            if signature.is_forward:
                results = _passes.forward(config, target, named)
            else:
                results = _passes.backward(config, target, named, signature.outputs)
            return [results[name] for name in signature.outputs]

        return mlir.lower_fun(run, multiple_results=True)(ctx, *values)

    return rule


attention_p = Primitive("jax_attn")
attention_p.multiple_results = True
attention_p.def_abstract_eval(_result_types)
attention_p.def_impl(_eager)
batching.fancy_primitive_batchers[attention_p] = _batch
ad.primitive_jvps[attention_p] = _no_derivative
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(attention_p, lowering_for(_platform), platform=_platform)
