"""Every pass but the forward one as a term, and the two rules under which those passes are closed.

With its statistics held fixed, a row is a sum over its keys:

    R = (sum of dropout(weight) * value, sum of weight)

A tangent pass gives the mixed derivative of R along its directions. A backward pass multiplies that by the cotangents
(`d_output`, `d_log_sum_exp`) and gives the gradient. Both are linear in each direction, and symmetric in them. So the
tangent of either is the same pass with one more direction, and a transpose only exchanges one direction for another.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._problem import rows
from jax_attn._problem.config import Config
from jax_attn._problem.operands import COTANGENTS, TANGENT_RESULTS, Arrays, Types, sum_to
from jax_attn._problem.signature import Pass
from jax_attn._problem.tangents import Tangents, primal_of, tangent_of
from jax_attn._sharding.meshes import by_propagation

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

    @classmethod
    def of(cls, run: Pass, config: Config, arrays: Arrays) -> "Term":
        point = {name: x for name, x in arrays.items() if name == primal_of(name)}
        directions = tuple(
            {name: arrays[own] for name in each.moving if (own := tangent_of(name, each.number)) in arrays}
            for each in config.every(Tangents)
        )
        return cls(run, config.without_tangents(), point, directions)

    def along(self, direction: Arrays) -> "Term":
        return replace(self, directions=(*self.directions, direction))

    def without(self, index: int) -> "Term":
        return replace(self, directions=self.directions[:index] + self.directions[index + 1 :])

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
            options.append(Tangents(number=number, operands=tuple(operands)))
            arrays |= {tangent_of(name, number): x for name, x in direction.items()}
        return self.run(replace(self.config, options=tuple(options)), arrays, outputs)


def tangent(term: Term, moved: Term, results: Arrays, within_lengths: Callable[[Array], Array]) -> Arrays:
    """Of a term's `results`, where they have one. `moved` has the tangents of the term's arrays that are not 0.

    Only a backward pass may have an `output` here. `within_lengths` clears the rows of a cotangent that lie beyond.
    """
    time_major, is_backward = term.config.time_major, "d_output" in term.point
    held = [dict(each) for each in (term.point, *term.directions)]
    changes = [dict(each) for each in (moved.point, *moved.directions)]
    for arrays in (*held, *changes):
        arrays |= {name: within_lengths(x) for name, x in _only(arrays, ["d_output"]).items()}

    # All weights shrink as the log-sum-exp grows. That needs no kernel: it scales what the pass is linear in.
    parts = []
    changes[0].pop("row_max", None)
    if "row_sum" in changes[0]:
        row_sum = term.point["row_sum"]
        growth = changes[0].pop("row_sum") / jnp.where(row_sum == 0, 1, row_sum)
        if is_backward:
            for arrays, change in zip(held, changes, strict=True):
                shrinking = _times_rows(term.config, -growth, _only(arrays, COTANGENTS))
                change |= {
                    name: x.astype(arrays[name].dtype)
                    for name, x in _sum([shrinking, change]).items()
                    if name in shrinking
                }
        else:
            parts.append(_times_rows(term.config, -growth, results))

    if "output" in term.point:
        names = ("output", *COTANGENTS)
        given, moving = _only(held[0], names), _only(changes[0], names)
        found = jax.jvp(
            lambda varied: rows.without_output(given | varied, time_major), (_only(given, moving),), (moving,)
        )
        held[0] = _except(held[0], names) | found[0]
        changes[0] = _except(changes[0], names) | _only(found[1], {*moving, "d_log_sum_exp"} if moving else ())

    term = replace(term, point=held[0], directions=tuple(held[1:]))
    terms = [term.along(changes[0]), *(term.without(at).along(each) for at, each in enumerate(changes[1:]))]
    total = _sum([*parts, *(each.evaluate(tuple(results)) for each in terms)])
    return {name: x.astype(results[name].dtype) for name, x in total.items()}


def transposed(term: Term, linear: Term, cotangents: Arrays) -> Arrays:
    """From the `cotangents` of a term's results to those of its arrays, by their names in the pass.

    `linear` has the types of the arrays that the term is linear in, and the term has only the others.
    """
    found: Arrays = {}
    upstream = {
        name.removeprefix("d_") if name not in TANGENTS else "d" + name[1:]: x for name, x in cotangents.items()
    }

    def of_cotangents(rest: Term, types: Types, name_of: Callable[[str], str]) -> None:
        if wanted := _only(types, COTANGENTS):
            pushed = rest.pushing().along(upstream).evaluate(TANGENTS)
            found.update(
                {name_of(name): as_cotangent(pushed["t" + name[1:]], wanted[name]) for name in wanted if pushed}
            )

    of_cotangents(term, linear.point, str)
    for at, types in enumerate(linear.directions):
        rest = term.without(at)
        of_cotangents(rest, types, lambda name, number=at + 1: tangent_of(name, number))
        if wanted := _except(types, COTANGENTS):
            rest = rest.pulling(upstream) if cotangents.keys() <= set(TANGENTS) else rest.along(upstream)
            rest = replace(rest, point=rest.point | as_shared_as(rest.point, wanted))
            gradients = rest.evaluate(tuple(f"d_{name}" for name in wanted))
            found |= {tangent_of(name[2:], at + 1): as_cotangent(x, wanted[name[2:]]) for name, x in gradients.items()}
    return found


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
