"""Higher derivatives: the JVP and the transpose of a tangent or backward pass, which are again such passes.

With its statistics held fixed, a row is a sum over its keys:

    R = (sum of dropout(weight) * value, sum of weight)

A tangent pass gives the mixed derivative of R along its directions. A backward pass multiplies that by the cotangents
(`D_OUTPUT`, `D_LOG_SUM_EXP`) and gives the gradient. Both are linear in each direction. So the JVP of either is the
same pass with one more direction, and a transpose only exchanges a direction for the gradient.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_attn._problem import Arrays, Avals, Config, Operand, Pass, Runner, rows
from jax_attn._problem.derivatives import COTANGENTS, D_LOG_SUM_EXP, D_OUTPUT, Tangents
from jax_attn._problem.meshes import by_propagation
from jax_attn._problem.operands import OUTPUT, OUTPUT_PARTS, QUERY, ROW_MAX, ROW_SUM, sum_to
from jax_attn._problem.passes import TANGENT, BackwardPass, TangentPass

Value = TypeVar("Value")


def split_directions(
    config: Config, arrays: Mapping[Operand, Value]
) -> tuple[dict[Operand, Value], tuple[dict[Operand, Value], ...]]:
    """Separates a pass's arrays into the primal point and each direction's tangents, keyed by their primals."""
    directions = tuple({x.primal: arrays[x] for x in each.operands if x in arrays} for each in config.directions)
    return {operand: x for operand, x in arrays.items() if not operand.tangent_of}, directions


@dataclass(frozen=True)
class Term:
    """A mixed derivative of R: the point at which it is taken, and the nonzero tangents along each direction.

    A direction of a backward pass may have tangents of the cotangents too, so that one kernel gives its whole JVP.
    """

    run: Runner
    config: Config  # Without `Tangents`, which `evaluate` adds.
    point: Arrays
    directions: tuple[Arrays, ...] = ()
    inner: int = 0  # A backward pass takes its gradient after this many of the directions.

    @classmethod
    def create(cls, run: Runner, config: Config, arrays: Arrays) -> "Term":
        inner = sum(direction.is_inner for direction in config.directions)
        return cls(run, config.without(Tangents), *split_directions(config, arrays), inner)

    def add_direction(self, direction: Arrays) -> "Term":
        return replace(self, directions=(*self.directions, direction))

    def drop_direction(self, index: int) -> "Term":
        directions = self.directions[:index] + self.directions[index + 1 :]
        return replace(self, directions=directions, inner=self.inner - (index < self.inner))

    def replace_direction(self, index: int, direction: Arrays) -> "Term":
        return replace(self, directions=(*self.directions[:index], direction, *self.directions[index + 1 :]))

    def direction_to_gradient(self, index: int) -> "Term":
        """Takes the gradient at the place of that direction."""
        return replace(self.drop_direction(index), inner=index)

    def gradient_to_direction(self, direction: Arrays) -> "Term":
        """Differentiates along `direction` at the place of the gradient."""
        directions = (*self.directions[: self.inner], direction, *self.directions[self.inner :])
        return replace(self, directions=directions, inner=0)

    def with_cotangents(self, cotangents: Arrays) -> "Term":
        """For a backward pass: replaces the cotangents by these. One that is missing is 0."""
        term, dtype, row_sum = self.without_cotangents(), self.point[QUERY].dtype, self.point[ROW_SUM]
        d_output = cotangents.get(D_OUTPUT)
        if d_output is None:  # Made from `row_sum`, so that it is sharded alike.
            zeros = jnp.zeros_like(self.config.layout.broadcast_rows(row_sum), dtype)
            d_output = jnp.repeat(zeros, self.config.sizes(self.point)["v"], axis=-1)
        d_log_sum_exp = cotangents[D_LOG_SUM_EXP] if D_LOG_SUM_EXP in cotangents else jnp.zeros_like(row_sum)
        return replace(term, point=term.point | {D_OUTPUT: d_output.astype(dtype), D_LOG_SUM_EXP: d_log_sum_exp})

    def without_cotangents(self) -> "Term":
        """For a tangent pass along the same directions."""
        point, *directions = (_except(each, COTANGENTS) for each in (self.point, *self.directions))
        return replace(self, point=point, directions=tuple(directions))

    def evaluate(self, pass_: Pass) -> Arrays:
        """Runs the pass. Returns {} if its results are 0, because a direction has no nonzero tangent."""
        if not all(self.directions) or not pass_.results(self.config):
            return {}
        for index, direction in enumerate(self.directions):
            if direction.keys() <= set(COTANGENTS):  # The pass is linear in them, so this is a pass of a lower order.
                return self.drop_direction(index).with_cotangents(direction).evaluate(pass_)
        arrays, options = dict(self.point), list(self.config.options)
        for number, direction in enumerate(self.directions, 1):
            tangents = {operand.tangent(number): x for operand, x in direction.items()}
            is_inner = number <= self.inner and isinstance(pass_, BackwardPass)
            options.append(Tangents(number=number, is_inner=is_inner, operands=tuple(tangents)))
            arrays |= tangents
        return self.run(replace(self.config, options=tuple(options)), pass_, arrays)


def jvp(term: Term, pass_: Pass, tangents: Term, results: Arrays) -> Arrays:
    """Returns the nonzero tangents of a term's `results`, given the nonzero `tangents` of its arrays.

    Only a backward pass may have an `OUTPUT` here, and its cotangents must be finite.
    """
    point, directions = _except(tangents.point, (ROW_MAX, ROW_SUM)), list(tangents.directions)

    # All weights shrink as the log-sum-exp grows. That takes no kernel: it scales the results, or the cotangents.
    parts = []
    if ROW_SUM in tangents.point:
        row_sum = term.point[ROW_SUM]
        shrinkage = -tangents.point[ROW_SUM] / jnp.where(row_sum == 0, 1, row_sum)
        parts = [_scale_rows(term.config, shrinkage, results)] if isinstance(pass_, TangentPass) else []

        def add_shrinkage(arrays: Arrays, change: Arrays) -> Arrays:
            scaled = _scale_rows(term.config, shrinkage, _only(arrays, COTANGENTS))
            return change | _cast_like(arrays, _sum([scaled, _only(change, scaled)]))

        point, *directions = map(add_shrinkage, (term.point, *term.directions), (point, *directions))

    if OUTPUT in term.point:
        term, point = _fold_output(term, point)
    terms = [term.add_direction(point), *(term.replace_direction(at, each) for at, each in enumerate(directions))]
    return _cast_like(results, _sum([*parts, *(each.evaluate(pass_) for each in terms)]))


def _fold_output(term: Term, tangents: Arrays) -> tuple[Term, Arrays]:
    """Applies `rows.fold_output_into_cotangent` to a backward pass's point, and its JVP to that point's tangents."""
    involved = (*OUTPUT_PARTS, *COTANGENTS)
    primals, nonzero = _only(term.point, involved), _only(tangents, involved)
    cotangents, their_tangents = jax.jvp(
        lambda varied: rows.fold_output_into_cotangent(primals | varied, term.config.layout),
        (_only(primals, nonzero),),
        (nonzero,),
    )
    their_tangents = _only(their_tangents, (*nonzero, D_LOG_SUM_EXP) if nonzero else ())
    return replace(term, point=_except(term.point, involved) | cotangents), _except(tangents, involved) | their_tangents


def transpose(term: Term, pass_: Pass, point: Avals, directions: tuple[Avals, ...], cotangents: Arrays) -> Arrays:
    """Returns the cotangents of the pass's linear inputs, given the `cotangents` of its results.

    `point` and `directions` have the types of those linear inputs, and `term` has the values of all the others.
    """
    found: Arrays = {}
    if isinstance(pass_, TangentPass):
        backward = term.with_cotangents({result.primal.gradient: x for result, x in cotangents.items()})
        for at, avals in enumerate(directions):
            found |= _as_tangents(at, _gradients(backward.direction_to_gradient(at), avals))
        return found

    direction = {gradient.wrt: x for gradient, x in cotangents.items()}
    for at, avals in enumerate(directions):
        tangent = term.drop_direction(at).gradient_to_direction(direction)
        backward = term.gradient_to_direction(direction).direction_to_gradient(at + (at >= term.inner))
        found |= _as_tangents(at, _cotangents_of_cotangents(tangent, avals))
        found |= _as_tangents(at, _gradients(backward, _except(avals, COTANGENTS)))
    return found | _cotangents_of_cotangents(term.gradient_to_direction(direction), point)


def _as_tangents(index: int, arrays: Arrays) -> Arrays:
    return {operand.tangent(index + 1): x for operand, x in arrays.items()}


def _cotangents_of_cotangents(term: Term, avals: Avals) -> Arrays:
    """A backward pass is linear in `D_OUTPUT` and `D_LOG_SUM_EXP`. Its transpose in those is a tangent pass."""
    tangents = term.without_cotangents().evaluate(TANGENT) if _only(avals, COTANGENTS) else {}
    found = _only({result.primal.gradient: x for result, x in tangents.items()}, avals)
    return {operand: as_cotangent(x, avals[operand]) for operand, x in found.items()}


def _gradients(term: Term, avals: Avals) -> Arrays:
    """Runs a backward pass, and returns its gradients as the cotangents of tangents that have these types."""
    term = replace(term, point=term.point | broadcast_to_tangents(term.point, avals))
    gradients = term.evaluate(BackwardPass(tuple(avals)))
    return {gradient.wrt: as_cotangent(x, avals[gradient.wrt]) for gradient, x in gradients.items()}


def broadcast_to_tangents(arrays: Arrays, tangents: Avals) -> Arrays:
    """A gradient has its operand's shape. So an operand that `vmap` shares, while it maps its tangent, is broadcast."""

    def broadcast(x: Array, tangent: ShapedArray) -> Array:
        shape = jnp.broadcast_shapes(x.shape, tangent.shape)
        if shape == x.shape:
            return x
        specs = zip(x.shape, jax.typeof(x).sharding.spec, tangent.sharding.spec, strict=True)
        spec = jax.P(*(theirs if size == 1 else own for size, own, theirs in specs))
        return by_propagation(jnp.broadcast_to, spec, x, shape=shape)

    return {operand: broadcast(arrays[operand], tangent) for operand, tangent in tangents.items()}


def as_cotangent(gradient: Array, aval: ShapedArray) -> Array:
    """Sums, reshards and casts a gradient to the type `aval`."""
    if (gradient.shape, jax.typeof(gradient).sharding.spec) != (aval.shape, aval.sharding.spec):
        gradient = by_propagation(sum_to, aval.sharding.spec, gradient, shape=aval.shape)
    return gradient.astype(aval.dtype)


def _scale_rows(config: Config, factors: Array, arrays: Arrays) -> Arrays:
    """Multiplies arrays that are shaped like the output, or like the row statistics, by a factor for each row."""
    return {
        operand: x.astype(factors.dtype) * (factors if operand.axes == "bnt" else config.layout.broadcast_rows(factors))
        for operand, x in arrays.items()
    }


def _sum(parts: list[Arrays]) -> Arrays:
    """Adds them up, operand by operand, in the dtype of the first part that has each."""
    total: Arrays = {}
    for part in parts:
        total |= {each: total[each] + x.astype(total[each].dtype) if each in total else x for each, x in part.items()}
    return total


def _only(arrays: Mapping[Operand, Value], operands: Container[Operand]) -> dict[Operand, Value]:
    return {operand: x for operand, x in arrays.items() if operand in operands}


def _except(arrays: Mapping[Operand, Value], operands: Container[Operand]) -> dict[Operand, Value]:
    return {operand: x for operand, x in arrays.items() if operand not in operands}


def _cast_like(models: Arrays, arrays: Arrays) -> Arrays:
    return {operand: x.astype(models[operand].dtype) for operand, x in arrays.items()}
