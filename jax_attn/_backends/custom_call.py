"""XLA custom calls that have names of their own in a profile.

XLA names an instruction after the JAX primitive that made it, so all calls by `jax.ffi.ffi_call` look alike.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_attn._problem import Shaped


def ffi_call(target: str, results: Sequence[Shaped]) -> Callable[..., list[Array]]:
    """Like `jax.ffi.ffi_call`, but the instruction has the name of its `target`."""

    def call(*inputs: Array, **attributes: object) -> list[Array]:
        return named_call(target, functools.partial(jax.ffi.ffi_lowering(target), **attributes), inputs, results)

    return call


def named_call(name: str, rule: mlir.LoweringRule, inputs: Iterable[Array], results: Iterable[Shaped]) -> list[Array]:
    """Emits what the lowering `rule` does, as an instruction called `name`. It cannot be transformed or run eagerly."""
    return _primitive(name).bind(*inputs, rule=rule, results=tuple((x.shape, x.dtype) for x in results))


def result_avals(inputs: Sequence[ShapedArray], results: Iterable[tuple]) -> list[ShapedArray]:
    """`results` are shapes and dtypes. Inside `shard_map`, they vary over each mesh axis that an input does."""
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in inputs))
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    axis_type = jax.sharding.ManualAxisType(varying=varying)
    return [ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=axis_type) for shape, dtype in results]


@functools.cache
def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *inputs, rule, results: result_avals(inputs, results))
    mlir.register_lowering(primitive, lambda context, *inputs, rule, results: rule(context, *inputs))
    return primitive
