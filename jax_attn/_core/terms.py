"""Every pass but the forward one as a term, and the two rules under which those passes are closed.

With its statistics held fixed, a row is a sum over its keys:

    R = (sum of dropout(weight) * value, sum of weight)

A tangent pass gives the mixed derivative of R along its directions. A backward pass multiplies that by the cotangents
(`d_output`, `d_log_sum_exp`) and gives the gradient. Both are linear in each direction. So the tangent of either is the
same pass with one more direction, and a transpose only exchanges a direction for the gradient.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._problem import rows
from jax_attn._problem.config import Config
from jax_attn._problem.meshes import by_propagation
from jax_attn._problem.operands import COTANGENTS, OUTPUT_PARTS, TANGENT_RESULTS, Arrays, Types, sum_to
from jax_attn._problem.signature import Pass, is_tangent
from jax_attn._problem.tangents import Tangents, primal_of, tangent_of

TANGENTS = tuple(result.name for result in TANGENT_RESULTS)


@dataclass(frozen=True)
class Term:
    """A pass's arrays, apart. A direction has the tangents that are not 0, under the names of their arrays.

    A direction of a backward pass may move the cotangents too, so that one kernel gives that pass's whole tangent.
    """

    run: Pass
    config: Config  # Without the directions.
    point: Arrays
    directions: tuple[Arrays, ...] = ()
    inner: int = 0  # A backward pass takes its gradient after so many of the directions.

    @classmethod
    def of(cls, run: Pass, config: Config, arrays: Arrays) -> "Term":
        point = {name: x for name, x in arrays.items() if name == primal_of(name)}
        directions = tuple(
            {name: arrays[own] for name in each.moving if (own := tangent_of(name, each.number)) in arrays}
            for each in config.every(Tangents)
        )
        inner = sum(each.is_inner for each in config.every(Tangents))
        return cls(run, config.without_tangents(), point, directions, inner)

    def along(self, direction: Arrays) -> "Term":
        return replace(self, directions=(*self.directions, direction))

    def without(self, index: int) -> "Term":
        directions = self.directions[:index] + self.directions[index + 1 :]
        return replace(self, directions=directions, inner=self.inner - (index < self.inner))

    def instead_of(self, index: int, direction: Arrays) -> "Term":
        return replace(self, directions=(*self.directions[:index], direction, *self.directions[index + 1 :]))

    def with_gradient_for(self, index: int) -> "Term":
        return replace(self.without(index), inner=index)

    def for_gradient(self, direction: Arrays) -> "Term":
        """With `direction` in the gradient's place."""
        directions = (*self.directions[: self.inner], direction, *self.directions[self.inner :])
        return replace(self, directions=directions, inner=0)

    def pulling(self, cotangents: Arrays) -> "Term":
        """The backward pass of these cotangents alone."""
        term, output = self.pushing(), self.config.full_shape("output", self.point)
        dtype, row_sum = self.point["query"].dtype, self.point["row_sum"]
        d_output = cotangents.get("d_output")
        if d_output is None:
            d_output = jnp.zeros_like(rows.by_position(row_sum, self.config.time_major), dtype)[..., None]
            d_output = jnp.repeat(d_output, output[-1], axis=-1)
        given = {"d_output": d_output.astype(dtype), "d_log_sum_exp": jnp.zeros_like(row_sum)}
        return replace(term, point=term.point | given | _only(cotangents, ["d_log_sum_exp"]))

    def pushing(self) -> "Term":
        """The tangent pass along the same directions."""
        point, *directions = (_except(each, COTANGENTS) for each in (self.point, *self.directions))
        return replace(self, point=point, directions=tuple(directions))

    def evaluate(self, outputs: tuple[str, ...]) -> Arrays:
        """Empty if it is 0."""
        if not all(self.directions) or not outputs:
            return {}
        for index, direction in enumerate(self.directions):
            if direction.keys() <= set(COTANGENTS):  # The pass is linear in them, so this is one of a lower order.
                return self.without(index).pulling(direction).evaluate(outputs)
        arrays, options = dict(self.point), list(self.config.options)
        for number, direction in enumerate(self.directions, 1):
            operands = (self.config.operand(name)._replace(name=tangent_of(name, number)) for name in direction)
            is_inner = number <= self.inner and not is_tangent(outputs)
            options.append(Tangents(number=number, is_inner=is_inner, operands=tuple(operands)))
            arrays |= {tangent_of(name, number): x for name, x in direction.items()}
        return self.run(replace(self.config, options=tuple(options)), arrays, outputs)


def tangent(term: Term, moved: Term, results: Arrays) -> Arrays:
    """Of a term's `results`, where they have one. `moved` has the tangents of the term's arrays that are not 0.

    Only a backward pass may have an `output` here, and its cotangents must be finite.
    """
    point, directions = _except(moved.point, ("row_max", "row_sum")), list(moved.directions)

    # All weights shrink as the log-sum-exp grows. That takes no kernel: it scales the results, or the cotangents.
    parts = []
    if "row_sum" in moved.point:
        row_sum = term.point["row_sum"]
        shrinking = -moved.point["row_sum"] / jnp.where(row_sum == 0, 1, row_sum)
        parts = [_times_rows(term.config, shrinking, results)] if "t_output" in results else []

        def with_shrinking(arrays: Arrays, change: Arrays) -> Arrays:
            scaled = _times_rows(term.config, shrinking, _only(arrays, COTANGENTS))
            return change | _like(arrays, _sum([scaled, _only(change, scaled)]))

        point, *directions = map(with_shrinking, (term.point, *term.directions), (point, *directions))

    if "output" in term.point:
        term, point = _without_output(term, point)
    terms = [term.along(point), *(term.instead_of(at, each) for at, each in enumerate(directions))]
    return _like(results, _sum([*parts, *(each.evaluate(tuple(results)) for each in terms)]))


def _without_output(term: Term, change: Arrays) -> tuple[Term, Arrays]:
    """A backward pass and the tangents of its point, with the output's part in the log-sum-exp's cotangent."""
    names = (*OUTPUT_PARTS, *COTANGENTS)
    given, moving = _only(term.point, names), _only(change, names)
    cotangents, tangents = jax.jvp(
        lambda varied: rows.without_output(given | varied, term.config.time_major), (_only(given, moving),), (moving,)
    )
    not_zero = (*moving, "d_log_sum_exp") if moving else ()
    term = replace(term, point=_except(term.point, names) | cotangents)
    return term, _except(change, names) | _only(tangents, not_zero)


def transposed(term: Term, linear: Term, cotangents: Arrays) -> Arrays:
    """From the `cotangents` of a term's results to those of its arrays, by their names in the pass.

    `linear` has the types of the arrays that the term is linear in, and the term has only the others.
    """
    found: Arrays = {}
    if cotangents.keys() <= set(TANGENTS):
        pulling = term.pulling(_renamed(cotangents, TANGENTS, COTANGENTS))
        for at, types in enumerate(linear.directions):
            found |= _of_direction(at, _gradients(pulling.with_gradient_for(at), types))
        return found

    direction = {name.removeprefix("d_"): x for name, x in cotangents.items()}
    for at, types in enumerate(linear.directions):
        backward = term.for_gradient(direction).with_gradient_for(at + (at >= term.inner))
        found |= _of_direction(at, _pushed(term.without(at).for_gradient(direction), types))
        found |= _of_direction(at, _gradients(backward, _except(types, COTANGENTS)))
    return found | _pushed(term.for_gradient(direction), linear.point)


def _of_direction(index: int, arrays: Arrays) -> Arrays:
    return {tangent_of(name, index + 1): x for name, x in arrays.items()}


def _pushed(term: Term, types: Types) -> Arrays:
    """The cotangents of a backward pass's cotangents, where those are among the `types`."""
    pushed = term.pushing().evaluate(TANGENTS if _only(types, COTANGENTS) else ())
    found = _only(_renamed(pushed, TANGENTS, COTANGENTS), types)
    return {name: as_cotangent(x, types[name]) for name, x in found.items()}


def _gradients(term: Term, types: Types) -> Arrays:
    """Of a backward pass, as the cotangents of tangents that have these types."""
    term = replace(term, point=term.point | as_shared_as(term.point, types))
    found = term.evaluate(tuple(f"d_{name}" for name in types))
    return {name: as_cotangent(found[f"d_{name}"], aval) for name, aval in types.items() if found}


def as_shared_as(arrays: Arrays, tangents: Types) -> Arrays:
    """A gradient has the shape of its operand. Under `vmap`, examples may share an operand and not its tangent."""

    def one(x: Array, tangent: jax.core.ShapedArray) -> Array:
        shape = jnp.broadcast_shapes(x.shape, tangent.shape)
        if shape == x.shape:
            return x
        specs = zip(x.shape, jax.typeof(x).sharding.spec, tangent.sharding.spec, strict=True)
        spec = jax.P(*(theirs if size == 1 else own for size, own, theirs in specs))
        return by_propagation(_broadcast, spec, x, static=(shape,))

    return {name: one(arrays[name], tangent) for name, tangent in tangents.items()}


def _broadcast(shape: tuple[int, ...], x: Array) -> Array:
    return jnp.broadcast_to(x, shape)


def as_cotangent(gradient: Array, tangent: jax.core.ShapedArray) -> Array:
    """As the cotangent of an array of this type."""
    if (gradient.shape, jax.typeof(gradient).sharding.spec) != (tangent.shape, tangent.sharding.spec):
        gradient = by_propagation(_summed_to, tangent.sharding.spec, gradient, static=(tangent.shape,))
    return gradient.astype(tangent.dtype)


def _summed_to(shape: tuple[int, ...], x: Array) -> Array:
    return sum_to(x, shape)


def _times_rows(config: Config, factors: Array, arrays: Arrays) -> Arrays:
    def one(name: str, x: Array) -> Array:
        is_row = config.axes_of(name) == "bnt"
        return x.astype(factors.dtype) * (
            factors if is_row else rows.by_position(factors, config.time_major)[..., None]
        )

    return {name: one(name, x) for name, x in arrays.items()}


def _sum(parts: list[Arrays]) -> Arrays:
    """In the dtype of the first part that has each name."""
    total: Arrays = {}
    for part in parts:
        total |= {name: total[name] + x.astype(total[name].dtype) if name in total else x for name, x in part.items()}
    return total


def _only(arrays: Types, names: Iterable[str]) -> Arrays:
    return {name: x for name, x in arrays.items() if name in names}


def _except(arrays: Types, names: Iterable[str]) -> Arrays:
    return {name: x for name, x in arrays.items() if name not in names}


def _like(arrays: Arrays, found: Arrays) -> Arrays:
    return {name: x.astype(arrays[name].dtype) for name, x in found.items()}


def _renamed(arrays: Arrays, old: Iterable[str], new: Iterable[str]) -> Arrays:
    return {after: arrays[before] for before, after in zip(old, new, strict=True) if before in arrays}
