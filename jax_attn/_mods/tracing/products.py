"""Finds the long dot products that a `score_mod` adds to its score, as in `score + c * a[query] @ b[key]`.

The splitter has made a step of each multiplication. Here they leave the program, to become features of Q and K.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.tracing import vectors
from jax_attn._mods.tracing.outside import Frame, Outside
from jax_attn._mods.tracing.splitter import Splitter

_ROUNDINGS = ("to_bfloat16", "to_float16")
_PER_TOKEN = ("per_head", "per_query", "per_key")

Factors = tuple[tuple[str, int], ...]  # Each is "mul" or "div", and the step that a term is multiplied or divided by.


class Product(NamedTuple):
    """Two finite vectors, whose dot product is added to the score."""

    of_query: Outside
    of_key: Outside


def taken_out(
    splitter: Splitter, frame: Frame, result: int, can_hold: Callable[[np.dtype], bool]
) -> tuple[int, list[Product]]:
    """The function's result for a score that already includes the products, and those.

    `can_hold` says whether Q and K can hold the features of a vector of some dtype.
    """
    steps, score = splitter.steps, splitter.emit("score", "float")
    values = {name: value for value, name in splitter.operands.items()}

    groups = defaultdict(list)
    for number, factors in _terms_added_to(splitter, score, result):
        reads = {steps[at].operation: values.get(steps[at].detail) for at in steps[number].inputs}
        a, b = (getattr(reads.get(side), "element_of", None) for side in ("per_query", "per_key"))
        if a and b and can_hold(a[0].dtype) and can_hold(b[0].dtype):
            groups[a[0], b[0], factors].append((number, a[1], b[1]))

    def factor_of(number: int) -> Outside:
        step = steps[number]
        return frame.constant(np.array(step.value, np.float32)) if step.operation == "literal" else values[step.detail]

    products, replaced, new_score = [], dict[int, int](), score
    for (*whole, factors), terms in groups.items():
        if len(terms) <= vectors.SHORT:
            continue
        numbers, *indices = zip(*terms, strict=True)
        replaced |= dict.fromkeys(numbers, splitter.literal(0, "float"))
        sides = []
        for vector, own in zip(whole, indices, strict=True):
            is_of_key = vector.side == "per_key"
            scaling = [(how, factor_of(at)) for how, at in factors if (steps[at].operation == "per_key") == is_of_key]
            features, poison = _features(frame, vector, own, scaling)
            sides.append(features)
            new_score = splitter.emit("add", "float", new_score, splitter.as_step(poison))
        products.append(Product(*sides))
    return _rebuilt(splitter, result, replaced | {score: new_score}) if products else result, products


def _terms_added_to(splitter: Splitter, score: int, result: int) -> Iterator[tuple[int, Factors]]:
    """The multiplications that are added to the score before any other use of it, and that serve nothing else."""
    steps, minus = splitter.steps, (("mul", splitter.literal(-1, "float")),)
    users = defaultdict(list, {result: [result]})
    for number in splitter.needed_for(result):
        for each in steps[number].inputs:
            users[each].append(number)

    def is_factor(number: int) -> bool:
        return steps[number].operation in ("literal", *_PER_TOKEN)

    waiting: list[tuple[int, Factors]] = []
    total = score
    while total != result and len(users[total]) == 1:
        step = steps[user := users[total][0]]
        if step.operation != "add" and (step.operation, step.inputs[0]) != ("sub", total):
            break
        waiting.append((step.inputs[step.inputs[0] == total], minus if step.operation == "sub" else ()))
        total = user

    while waiting:
        number, factors = waiting.pop()
        step = steps[number]
        if len(users[number]) > 1 or step.kind != "float":
            continue
        match step.operation, step.inputs:
            case "add" | "sub", (a, b):
                waiting += [(b, factors + minus if step.operation == "sub" else factors), (a, factors)]
            case "neg", (a,):
                waiting.append((a, factors + minus))
            case operation, (a,) if operation in _ROUNDINGS:
                waiting.append((a, factors))
            case "mul", (a, b) if is_factor(a) and is_factor(b):
                yield number, factors
            case "mul" | "div", (a, b) if is_factor(b):
                waiting.append((a, (*factors, (step.operation, b))))
            case "mul", (a, b) if is_factor(a):
                waiting.append((b, (*factors, ("mul", a))))


def _features(
    frame: Frame, vector: Outside, indices: tuple[int, ...], factors: list[tuple[str, Outside]]
) -> tuple[Outside, Outside]:
    """These elements of a vector, scaled; and a term for the score, which is NaN if one is not finite, and else 0.

    Such a token's features are zeros, so that it reaches no result and no gradient where it is hidden.
    """
    dtypes = [vector.dtype, *(dtype for _, each in factors for dtype in (each.dtype, np.float32))]
    dtype = max(map(np.dtype, dtypes), key=lambda each: each.itemsize)

    def scaled(x: Array, *scalars: Array) -> Array:
        x = x.ravel() if indices == tuple(range(math.prod(vector.shape))) else x.ravel()[np.array(indices)]
        x = x.astype(dtype)
        for (how, _), scalar in zip(factors, scalars, strict=True):
            x = x * scalar.astype(dtype) if how == "mul" else x / scalar.astype(dtype)
        return x

    def is_finite(*inputs: Array) -> Array:
        return jnp.isfinite(scaled(*inputs)).all()

    def finite(is_finite: Array, x: Array, *scalars: Array) -> Array:
        return scaled(jnp.where(is_finite, x, 0), *(jnp.where(is_finite, each, 1) for each in scalars))

    inputs = [vector, *(each for _, each in factors)]
    flag = frame.each(is_finite, jax.ShapeDtypeStruct((), bool), inputs)

    return (
        frame.each(finite, jax.ShapeDtypeStruct((len(indices),), dtype), [flag, *inputs]),
        frame.each(
            lambda flag: jnp.where(flag, np.float32(0), np.float32(np.nan)),
            jax.ShapeDtypeStruct((), np.float32),
            [flag],
        ),
    )


def _rebuilt(splitter: Splitter, result: int, replaced: dict[int, int]) -> int:
    """With some steps `replaced`. What only scales or rounds a term that is now 0 goes too."""
    zero, numbers = splitter.literal(0, "float"), dict(replaced)
    for number in splitter.needed_for(result):
        if number in replaced:
            continue
        step = splitter.steps[number]
        is_gone = [numbers[each] == zero != each for each in step.inputs]
        if step.operation in ("mul", "div", "neg", *_ROUNDINGS) and any(is_gone):
            numbers[number] = zero
        elif step.operation == "sub" and is_gone[1]:
            numbers[number] = numbers[step.inputs[0]]
        else:
            numbers[number] = splitter.repeat(step, [numbers[each] for each in step.inputs])
    return numbers[result]
