"""Checks of the arguments' shapes. An axis along which an argument is shared keeps size 1."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import checks, integers
from jax_attn._api.integers import IntegerArray
from jax_attn._core.sharding import explicit
from jax_attn._problem import Arrays, CallShape, Layout, MeshAxes
from jax_attn._problem.operands import KEY, QUERY, VALUE


def checked_inputs(given: Arrays, layout: Layout) -> Arrays:
    """Returns the query, the key and any value with the same number of batch axes, which is at least one."""
    for operand, x in given.items():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(
                f"`{operand.name}` must have a floating-point dtype, got {x.dtype}. Cast it, say to float32."
            )
        if x.dtype != (dtype := given[QUERY].dtype):
            raise TypeError(f"`{operand.name}` is {x.dtype} but `query` is {dtype}. Cast them all to one dtype.")
        shape = (1, *x.shape)  # As in `jax.nn`, a batch-major array may lack any of its leading axes.
        if x.ndim < (1 if layout is Layout.BATCH_MAJOR else 3) or 0 in (shape[layout.head_axis], shape[-1]):
            raise ValueError(
                f"`{operand.name}` must have shape {layout} with nonzero heads and head dim, got {x.shape}."
            )

    rank, first = max(4, *(x.ndim for x in given.values())), layout.batch_axis
    arrays = {
        operand: x if x.ndim == rank else jnp.expand_dims(x, range(first, first + rank - x.ndim))
        for operand, x in given.items()
    }
    query, key, value = (x.shape for x in (arrays[QUERY], arrays[KEY], arrays.get(VALUE, arrays[KEY])))
    length, heads = layout.length_axis, layout.head_axis

    def require(holds: bool, need: str) -> None:
        if not holds:
            shapes = ", ".join(f"`{operand.name}` {x.shape}" for operand, x in given.items())
            flag = next((f"`{flag}=True`" for flag, is_set in layout.keywords.items() if is_set), "`time_major=False`")
            raise ValueError(f"{need}. With {flag} the layout is {layout}; got {shapes}.")

    for name, shape in (("key", key), ("value", value)):
        sizes = zip(layout.batch_shape(shape), layout.batch_shape(query), strict=True)
        fits = all(size in (1, full) for size, full in sizes)
        require(fits, f"`{name}` must have the batch axes of `query`, or size 1 where examples share it")
    require(key[-1] == query[-1], "`key` must have the head dim of `query`")
    require(all(value[at] == key[at] for at in (length, heads)), "`value` must have the length and heads of `key`")
    require(query[heads] % key[heads] == 0, "The heads of `query` must be a multiple of those of `key`")
    return arrays


def call_shape(query: Array, key: Array, layout: Layout, ring_axes: MeshAxes = ()) -> CallShape:
    queries, keys = (x.shape[layout.length_axis] * jax.lax.axis_size(ring_axes) for x in (query, key))
    batch, heads = layout.batch_shape(query.shape), query.shape[layout.head_axis]
    rows = explicit.row_sharding(query, key, layout)
    return CallShape(batch, queries, keys, heads, query.shape[-1], query.dtype, layout, rows, ring_axes)


def per_example(call: CallShape, name: str, values: object, *bounds: int) -> Array:
    """Returns the argument `name` as int32 [*B], clamped to the `bounds`."""
    array = integers.as_integers(name, values)
    return integers.clamp(array, *bounds).reshape(checks.broadcastable(name, array.shape, call.batch, "[batch]"))


def per_head(call: CallShape, name: str, values: object) -> Array:
    """Returns the argument `name` as [*B,N], in the accumulation dtype."""
    array = checks.real_array(name, values)
    shape = checks.broadcastable(name, array.shape, (*call.batch, call.heads), "[batch, heads]")
    return array.astype(call.accumulation_dtype).reshape(shape)


def per_score(call: CallShape, name: str, values: Array) -> Array:
    """Returns the argument `name` as [*B,N,T,S]."""
    needed = (*call.batch, call.heads, call.queries, call.keys)
    return values.reshape(checks.broadcastable(name, values.shape, needed, "[batch, heads, queries, keys]"))


def per_token(
    call: CallShape, what: str, query_values: object, key_values: object
) -> tuple[IntegerArray, IntegerArray] | None:
    """Returns the arguments `query_<what>` and `key_value_<what>` as integers [*B,T] and [*B,S], if they are given."""
    query_name, key_name = f"query_{what}", f"key_value_{what}"
    if query_values is None:
        if key_values is not None:
            raise ValueError(f"`{key_name}` needs `{query_name}` to be compared with. Pass both.")
        return None
    if key_values is None and call.queries != call.keys:
        raise ValueError(
            f"`{key_name}` is needed: it defaults to `{query_name}`, but there are {call.queries} queries and "
            f"{call.keys} keys."
        )
    of_queries = _tokens_last(call, query_name, query_values, call.queries)
    return of_queries, of_queries if key_values is None else _tokens_last(call, key_name, key_values, call.keys)


def _tokens_last(call: CallShape, name: str, values: object, length: int) -> IntegerArray:
    array, axis = integers.as_integers(name, values), call.layout.token_axis
    needed = call.layout.token_shape(call.batch, length // jax.lax.axis_size(call.ring_axes))
    axes = "[batch, length]" if axis else "[length, batch]"
    if array.ndim == 0 or array.shape[axis] != needed[axis]:
        raise ValueError(f"`{name}` must have shape {axes} = {needed}, got {array.shape}.")
    if array.ndim > 1:
        checks.broadcastable(name, array.shape, needed, axes)
    array = array.__array_namespace__().moveaxis(array, axis, -1)
    return array.reshape((1,) * (len(needed) - array.ndim) + array.shape)
