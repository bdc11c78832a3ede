"""An array with the bits of one computation and the derivatives of another."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_attn._problem import meshes


def with_derivatives_of(value: Array, surrogate: Array) -> Array:
    """`value`, whose derivatives of every order are those of `surrogate`. The two must be equal up to rounding.

    A compiled program that takes no derivative does not compute `surrogate`.
    """
    return _surrogate_p.bind(*meshes.varying_alike((jax.lax.stop_gradient(value), surrogate)))


def _jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _surrogate_p.bind(*primals), tangents[1]


def _batch(axis: Any, operands: Sequence[Array], mapped: Sequence[int | None]) -> tuple[Array, int | None]:
    if all(dim is None for dim in mapped):
        return _surrogate_p.bind(*operands), None
    pairs = zip(operands, mapped, strict=True)
    return _surrogate_p.bind(
        *(batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs)
    ), 0


# Not a `custom_jvp`: differentiating a `scan` can inline one, and the next derivative would then be 0.
_surrogate_p = Primitive("jax_attn_surrogate")
_surrogate_p.def_abstract_eval(lambda value, surrogate: surrogate)
_surrogate_p.def_impl(lambda value, surrogate: value)
ad.primitive_jvps[_surrogate_p] = _jvp
batching.fancy_primitive_batchers[_surrogate_p] = _batch
mlir.register_lowering(_surrogate_p, lambda context, value, surrogate: [value])
