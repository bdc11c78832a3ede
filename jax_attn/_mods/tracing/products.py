"""Finds the long dot products that a `score_mod` adds to its score, as in `score + c * a[query] @ b[key]`.

Partial evaluation has unrolled each into multiplications. Here those leave the program, to become features of Q and K.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.program.builder import scalar
from jax_attn._mods.program.ir import ROUNDINGS, dependencies
from jax_attn._mods.tracing import vectors
from jax_attn._mods.tracing.hoisted import Hoisted, Hoister
from jax_attn._mods.tracing.partial_eval import PartialEvaluator

Factors = tuple[tuple[str, int], ...]  # Each is "mul" or "div", and the step that a term is multiplied or divided by.


class DotProduct(NamedTuple):
    """Two finite vectors, whose dot product is added to the score."""

    query: Hoisted
    key: Hoisted


def extract(
    evaluator: PartialEvaluator, result: int, can_append: Callable[[np.dtype], bool]
) -> tuple[int, list[DotProduct]]:
    """Returns the step that gives `result` from a score which already includes the dot products, and those products.

    `can_append` says whether Q and K can take the features of a vector of some dtype.
    """
    steps, score, hoister = evaluator.steps, evaluator.input("score"), evaluator.hoister
    values = evaluator.values_by_name()

    groups = defaultdict(list)
    for number, factors in _terms_added_to(evaluator, score, result):
        reads = {steps[at].operation: values.get(steps[at].detail) for at in steps[number].inputs}
        a, b = (getattr(reads.get(read), "element_of", None) for read in ("per_query", "per_key"))
        if a and b and can_append(a[0].dtype) and can_append(b[0].dtype):
            groups[a[0], b[0], factors].append((number, a[1], b[1]))

    def factor_of(number: int) -> Hoisted:
        step = steps[number]
        return (
            hoister.constant(np.array(step.value, np.float32)) if step.operation == "literal" else values[step.detail]
        )

    products, replaced, new_score = [], dict[int, int](), score
    for (*pair, factors), terms in groups.items():
        if len(terms) <= vectors.SHORT:
            continue
        numbers, *indices = zip(*terms, strict=True)
        replaced |= dict.fromkeys(numbers, evaluator.literal(0))
        sides = []
        for vector, elements in zip(pair, indices, strict=True):
            is_of_key = vector.read == "per_key"
            scaling = [(how, factor_of(at)) for how, at in factors if (steps[at].operation == "per_key") == is_of_key]
            features, poison = _features(hoister, vector, elements, scaling)
            sides.append(features)
            new_score = evaluator.emit("add", "float", new_score, evaluator.as_step(poison))
        products.append(DotProduct(*sides))
    return _substitute(evaluator, result, replaced | {score: new_score}) if products else result, products


def _terms_added_to(evaluator: PartialEvaluator, score: int, result: int) -> Iterator[tuple[int, Factors]]:
    """Yields the multiplications that are added to the score before any other use of it, and have no other use."""
    steps, minus = evaluator.steps, (("mul", evaluator.literal(-1)),)
    users = defaultdict(list, {result: [result]})
    for number in dependencies(evaluator.steps, [result]):
        for each in steps[number].inputs:
            users[each].append(number)

    def is_factor(number: int) -> bool:
        return steps[number].operation in ("literal", "per_head", "per_query", "per_key")

    worklist: list[tuple[int, Factors]] = []
    total = score
    while total != result and len(users[total]) == 1:
        step = steps[user := users[total][0]]
        if step.operation != "add" and (step.operation, step.inputs[0]) != ("sub", total):
            break
        worklist.append((step.inputs[step.inputs[0] == total], minus if step.operation == "sub" else ()))
        total = user

    while worklist:
        number, factors = worklist.pop()
        step = steps[number]
        if len(users[number]) > 1 or step.type != "float":
            continue
        match step.operation, step.inputs:
            case "add" | "sub", (a, b):
                worklist += [(b, factors + minus if step.operation == "sub" else factors), (a, factors)]
            case "neg", (a,):
                worklist.append((a, factors + minus))
            case operation, (a,) if operation in ROUNDINGS:
                worklist.append((a, factors))
            case "mul", (a, b) if is_factor(a) and is_factor(b):
                yield number, factors
            case "mul" | "div", (a, b) if is_factor(b):
                worklist.append((a, (*factors, (step.operation, b))))
            case "mul", (a, b) if is_factor(a):
                worklist.append((b, (*factors, ("mul", a))))


def _features(
    hoister: Hoister, vector: Hoisted, indices: tuple[int, ...], factors: list[tuple[str, Hoisted]]
) -> tuple[Hoisted, Hoisted]:
    """Returns these elements of a vector, scaled; and a term for the score: NaN if one is not finite, and else 0.

    Such a token gets zeros as its features, so that where it is hidden it reaches no result and no gradient.
    """
    dtypes = [vector.dtype, *(dtype for _, each in factors for dtype in (each.dtype, np.float32))]
    dtype = max(map(np.dtype, dtypes), key=lambda each: each.itemsize)

    def scale(x: Array, *scalars: Array) -> Array:
        x = x.ravel() if indices == tuple(range(math.prod(vector.shape))) else x.ravel()[np.array(indices)]
        x = x.astype(dtype)
        for (operation, _), factor in zip(factors, scalars, strict=True):
            x = x * factor.astype(dtype) if operation == "mul" else x / factor.astype(dtype)
        return x

    def is_finite(*inputs: Array) -> Array:
        return jnp.isfinite(scale(*inputs)).all()

    def scale_or_zero(is_finite: Array, x: Array, *scalars: Array) -> Array:
        return scale(jnp.where(is_finite, x, 0), *(jnp.where(is_finite, each, 1) for each in scalars))

    inputs = [vector, *(each for _, each in factors)]
    flag = hoister.map(is_finite, scalar(bool), inputs)
    poison = hoister.map(lambda flag: jnp.where(flag, np.float32(0), np.float32(np.nan)), scalar(np.float32), [flag])
    return hoister.map(scale_or_zero, jax.ShapeDtypeStruct((len(indices),), dtype), [flag, *inputs]), poison


def _substitute(evaluator: PartialEvaluator, result: int, replaced: dict[int, int]) -> int:
    """Emits `result` again with some steps `replaced`, and drops what only scales or rounds a term that is now 0."""
    zero, numbers = evaluator.literal(0), dict(replaced)
    for number in dependencies(evaluator.steps, [result]):
        if number in replaced:
            continue
        step = evaluator.steps[number]
        is_gone = [numbers[each] == zero != each for each in step.inputs]
        if step.operation in ("mul", "div", "neg", *ROUNDINGS) and any(is_gone):
            numbers[number] = zero
        elif step.operation == "sub" and is_gone[1]:
            numbers[number] = numbers[step.inputs[0]]
        else:
            numbers[number] = evaluator.copy_step(step, [numbers[each] for each in step.inputs])
    return numbers[result]
