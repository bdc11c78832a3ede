"""Interval arithmetic: from the intervals of a program's leaves in a tile, an interval for each of its values there.

An interval (`Span`) may be wider than the true range, never narrower. A float's is NaN at both ends if it is unknown.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._mods.program.ir import ROUNDINGS, Step, dtype_of, eval_step
from jax_attn._problem.grid import Span

# Operations that take their extremes at the corners of their inputs' spans. Those on floats are not always rounded as
# a kernel rounds them, so each comes with the relative and the absolute error that it is allowed.
_EXACT = ("min", "max", "clamp", "sign", "floor", "ceil", "round", "stop_gradient")
_ERRORS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "neg"), (2.0**-21, 2.0**-120)),
    **dict.fromkeys(("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p"), (2.0**-13, 2.0**-16)),
    **dict.fromkeys(("logistic", "tanh", "erf", "erfc", "atan"), (2.0**-13, 2.0**-16)),
    **dict.fromkeys(ROUNDINGS, (2.0**-7, 2.0**-14)),
}


def bound_step(step: Step, inputs: Sequence[Span], float_dtype: np.dtype) -> Span:
    """Bounds a step that is not a leaf."""

    def compute(*values: Array) -> Array:
        return eval_step(step, values, float_dtype)

    if step.operation == "literal":
        return Span(compute(), compute())
    if step.operation == "select":
        condition, a, b = inputs
        either = Span(jnp.minimum(a.least, b.least), jnp.maximum(a.greatest, b.greatest))
        return _where(condition.least, a, _where(condition.greatest, either, b))
    if step.type == "bool":
        return _bound_boolean(step.operation, inputs, compute)

    is_valid, span = (_bound_float if step.type == "float" else _bound_integer)(step, inputs, compute)
    dtype = dtype_of(step.type, float_dtype)
    unknown = (np.nan, np.nan) if step.type == "float" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    span = _where(is_valid, span, Span(*(jnp.asarray(dtype.type(end)) for end in unknown)))
    if step.type == "float":
        return span
    only = compute(*(each.least for each in inputs))
    return _where(_all(each.least == each.greatest for each in inputs), Span(only, only), span)


def _bound_boolean(operation: str, inputs: Sequence[Span], compute: Callable[..., Array]) -> Span:
    """`least` says whether the result is always true, and `greatest` whether it may be. Both are right for NaN."""
    a, b = inputs[0], inputs[-1]
    match operation:
        case "lt":
            return Span(lax.lt(a.greatest, b.least), ~lax.ge(a.least, b.greatest))
        case "le":
            return Span(lax.le(a.greatest, b.least), ~lax.gt(a.least, b.greatest))
        case "eq" | "ne" | "xor":
            always = (a.least == b.greatest) & (a.greatest == b.least)
            never = lax.gt(a.least, b.greatest) | lax.gt(b.least, a.greatest)
            return Span(always, ~never) if operation == "eq" else Span(never, ~always)
        case "is_finite":
            return Span(_is_finite(a), jnp.ones_like(a.least, bool))
    return _at_corners(compute, inputs)


def _bound_float(step: Step, inputs: Sequence[Span], compute: Callable[..., Array]) -> tuple[Array | bool, Span]:
    """Returns where the interval is valid, and the interval. Elsewhere nothing is known."""
    operation, span = step.operation, _at_corners(compute, inputs)
    if operation == "abs":
        return True, _extend_to_zero(span, inputs[0])
    if operation == "mul" and len(set(step.inputs)) == 1:
        span = _extend_to_zero(_at_corners(lambda x: x * x, inputs[:1]), inputs[0])
    if operation not in _ERRORS:
        return operation in (*_EXACT, "convert"), span
    relative, absolute = _ERRORS[operation]
    least, greatest = (end + sign * (relative * abs(end) + absolute) for sign, end in zip((-1, 1), span, strict=True))
    is_valid = _all(map(_is_finite, (*inputs, Span(least, greatest))))
    return is_valid & ~_contains_zero(inputs[-1]) if operation == "div" else is_valid, Span(least, greatest)


def _bound_integer(step: Step, inputs: Sequence[Span], compute: Callable[..., Array]) -> tuple[Array | bool, Span]:
    """Returns where the interval is valid, and the interval. Elsewhere the result may have wrapped around."""
    operation, a, b, span = step.operation, inputs[0], inputs[-1], _at_corners(compute, inputs)
    if operation == "convert":
        is_float = jnp.issubdtype(a.least.dtype, jnp.floating)
        return a.least == a.least if is_float else compute(a.least) <= compute(a.greatest), span
    if operation in (*_EXACT, "not") or step.type == "uint":
        return operation in (*_EXACT, "not"), span

    zero = jnp.zeros_like(span.least)
    match operation:
        case "add" | "sub" | "mul" | "div" | "neg" | "abs":
            # In float32 the same corners show, but for a rounding, whether it would wrap around.
            in_float = _at_corners(compute, [Span(*(end.astype(np.float32) for end in each)) for each in inputs])
            fits = jnp.maximum(abs(in_float.least), abs(in_float.greatest)) < 2**31 - 2**12
            has_zero = operation == "abs" or (operation == "mul" and len(set(step.inputs)) == 1)
            return fits & ~_contains_zero(b) if operation == "div" else fits, _extend_to_zero(
                span, a
            ) if has_zero else span
        case "rem":
            is_monotonic = (b.least == b.greatest) & (lax.div(a.least, b.least) == lax.div(a.greatest, b.least))
            around = Span(jnp.where(a.least < 0, 1 - b.greatest, zero), jnp.where(a.greatest > 0, b.greatest - 1, zero))
            return b.least > 0, _where(is_monotonic, span, around)
        case "and":
            most = (jnp.where(each.least >= 0, each.greatest, np.iinfo(np.int32).max) for each in inputs)
            return (a.least >= 0) | (b.least >= 0), Span(zero, jnp.minimum(*most))
        case "shift_right_arithmetic":
            return b.least >= 0, span
        case "shift_right_logical":
            return (a.least >= 0) & (b.least >= 0), span
    return False, span


def bound_windows(table: Array, firsts: Array, width: int) -> Span:
    """Bounds the `width` entries of the last axis from each of `firsts` on, ignoring those beyond the table's ends.

    The table is cut into pieces of that width, so each window is a suffix of one piece and a prefix of the next.
    """
    *leading, length = table.shape
    padded = jnp.pad(table, [(0, 0)] * len(leading) + [(width, (length // width + 2) * width - length)], mode="edge")
    pieces, firsts = padded.reshape(*leading, -1, width), firsts.clip(-width, length) + width

    def extreme(running: Callable[..., Array], combine: Callable[..., Array]) -> Array:
        ends, starts = (running(pieces, pieces.ndim - 1, reverse).reshape(padded.shape) for reverse in (True, False))
        return take(combine(ends[..., : 1 - width or None], starts[..., width - 1 :]), firsts)

    return Span(extreme(lax.cummin, jnp.minimum), extreme(lax.cummax, jnp.maximum))


def bound_entries(table: Array, flat: Span, indices: Sequence[Span]) -> Span:
    """Bounds a look-up at the index `flat`. For a boolean table, `indices` along each axis make the bounds tight."""
    rank = flat.least.ndim - 2
    entries = table.reshape(*table.shape[:rank], -1)
    if not indices:
        only = take(entries, flat.least)
        whole = (extreme(entries, -1)[..., None, None] for extreme in (jnp.min, jnp.max))
        return _where(flat.least == flat.greatest, Span(only, only), Span(*whole))

    # A summed-area table: its values at a box's corners give the number of true entries within the box.
    sums = functools.reduce(lambda x, axis: x.cumsum(axis, np.int32), range(rank, table.ndim), table)
    sums = jnp.pad(sums, [(0, 0)] * rank + [(1, 0)] * len(indices))
    sides = [(each.greatest + 1, each.least) for each in indices]
    count = jnp.zeros((), np.int32)
    for corner in itertools.product((0, 1), repeat=len(indices)):
        at = jnp.zeros((), np.int32)
        for side, is_near, size in zip(sides, corner, sums.shape[rank:], strict=True):
            at = at * size + side[is_near]
        count += (-1) ** sum(corner) * take(sums.reshape(*table.shape[:rank], -1), at)
    return Span(count == functools.reduce(jnp.multiply, (far - near for far, near in sides)), count > 0)


def take(rows: Array, indices: Array) -> Array:
    """Gathers [*B,N,T,S] from `rows` of [*B,N,entries], at clamped indices. Any axis may have size 1."""
    indices = jnp.expand_dims(indices, range(rows.ndim + 1 - indices.ndim))
    return jnp.take_along_axis(rows[..., None, :], indices.clip(0), axis=-1, mode="clip")


def _at_corners(compute: Callable[..., Array], inputs: Sequence[Span]) -> Span:
    values = [compute(*corner) for corner in itertools.product(*inputs)]
    return Span(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _extend_to_zero(span: Span, argument: Span) -> Span:
    """Corrects the interval of an absolute value or a square, whose minimum is 0 where its input changes sign."""
    return Span(jnp.where(_contains_zero(argument), 0, span.least), span.greatest)


def _contains_zero(span: Span) -> Array:
    return (span.least <= 0) & (span.greatest >= 0)


def _is_finite(span: Span) -> Array:
    return jnp.isfinite(span.least) & jnp.isfinite(span.greatest)


def _where(condition: Array | bool, a: Span, b: Span) -> Span:
    return Span(jnp.where(condition, a.least, b.least), jnp.where(condition, a.greatest, b.greatest))


def _all(conditions: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_and, conditions)
