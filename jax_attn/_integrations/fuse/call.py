"""Computes an `Attention` with the kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_attn._api.attention import prepare_call
from jax_attn._integrations import kernels
from jax_attn._integrations.fuse import low_rows, options
from jax_attn._integrations.fuse.attention import Attention
from jax_attn._integrations.fuse.axes import BATCH_AXIS, CallAxes
from jax_attn._integrations.fuse.evaluation import Evaluator, Operands, Slots, read_array, slots_of
from jax_attn._integrations.fuse.expressions import Node
from jax_attn._integrations.fuse.indices import VALUE_FEATURE, Digits, NotFusable, extent
from jax_attn._integrations.fuse.low_rows import RowResults
from jax_attn._integrations.fuse.options import Keywords
from jax_attn._integrations.fuse.softmax import Softmax
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._problem import meshes
from jax_attn._problem.operands import accumulation_dtype


@jax.tree_util.register_static
@dataclass(frozen=True)
class CallSummary:
    """What a replacement runs."""

    implementation: str
    options: tuple[str, ...]


def needed_slots(attention: Attention) -> list[int]:
    dropout = attention.softmax.dropout
    return slots_of(*attention.inputs, *([dropout.uniform.inputs[1]] if dropout else []), *attention.expressions)


@functools.partial(jax.jit, static_argnums=0)
def fused_attention(attention: Attention, slots: Slots) -> tuple[Array, CallSummary]:
    """Returns the result of the second product. Raises `NotFusable` if no kernel can compute it."""
    axes, source, slots = attention.axes, attention.source, meshes.varying_alike(slots)
    value_feature = tuple(x for axis in source.output_axes for x in axis if x.coordinate == VALUE_FEATURE)
    value_feature = tuple(sorted(axes.atoms.of(value_feature), reverse=True))
    output_axes = axes.of_input(axes.query, axes.heads, value_feature)

    def read(parts: list[tuple[Node, Digits]], length: Digits, heads: Digits, may_be_shared: int = 0) -> Array:
        """Joins the features of the parts. The first `may_be_shared` axes keep size 1 where no part has them."""
        targets = [axes.of_input(length, heads, features) for _, features in parts]
        arrays = [read_array(node, slots, axes, target) for (node, _), target in zip(parts, targets, strict=True)]
        shared = jnp.broadcast_shapes(*(x.shape[:may_be_shared] for x in arrays))
        shapes = ((*shared, *map(extent, target[may_be_shared:])) for target in targets)
        return jnp.concatenate(
            [jnp.broadcast_to(x.astype(attention.dtype), shape) for x, shape in zip(arrays, shapes, strict=True)],
            axis=-1,
        )

    query = read([(each.query, each.features) for each in attention.products], axes.query, axes.heads)
    batch_axes = len(axes.mapped) + (axes.layout.batch_axis == 0)
    inputs = {
        "query": _constrained(attention, query, output_axes[:-1]),
        "key": read([(each.key, each.features) for each in attention.products], axes.key, axes.kv_heads, batch_axes),
        "value": read([(source.value, value_feature)], axes.key, axes.kv_heads, batch_axes),
    }
    if dropout := attention.softmax.dropout:
        inputs["dropout_rng"] = _random_keys(dropout.uniform, slots, axes)

    run = functools.partial(_one_call, attention, slots)
    try:
        with matmul_precision(_precision(attention)):
            output, summary = _map(run, len(axes.mapped), inputs, Operands.read(attention.expressions, slots, axes))
    except (NotImplementedError, ValueError) as refusal:
        raise NotFusable(str(refusal)) from None
    output = axes.atoms.arrange(_constrained(attention, output, output_axes[:-1]), output_axes, source.output_axes)
    return output.astype(source.output_dtype), summary


def _random_keys(uniform: Node, slots: Slots, axes: CallAxes) -> Array:
    """A key for each call. The model's own is split along the mapped axes on which it gave different random numbers."""
    keys = read_array(uniform.inputs[1], slots, axes, axes.of_scores[:BATCH_AXIS])
    pattern = axes.atoms.of(uniform.digits)
    for at, digit in enumerate(axes.mapped):
        if digit in pattern and keys.shape[at] == 1:
            split = jax.vmap(functools.partial(jax.random.split, num=digit.size))(keys.reshape(-1))
            keys = jnp.moveaxis(split.reshape(*keys.shape[:at], *keys.shape[at + 1 :], digit.size), -1, at)
    return keys


def _precision(attention: Attention) -> Any:
    """The highest of the products' precisions."""
    precisions = (attention.source.precision, *(each.precision for each in attention.products))
    given = [x for x in precisions if x is not None]
    if all(isinstance(x, tuple) for x in given):
        return [side for x in given if isinstance(x, tuple) for side in x] or None
    if len(set(given)) > 1:
        raise NotImplementedError("its products ask for different algorithms")
    return given[0]


def _constrained(attention: Attention, x: Array, target: list[Digits]) -> Array:
    """Shards the queries or the output as the program asks for the scores or the weights to be."""
    for sharding, source in attention.source.constraints:
        starts = {(axis[0].coordinate, axis[0].stride * axis[0].size): at for at, axis in enumerate(target) if axis}
        spec = [PartitionSpec.UNCONSTRAINED] * x.ndim
        for axis, names in zip(source, sharding.spec, strict=False):
            at = starts.get((axis[0].coordinate, axis[0].stride * axis[0].size)) if axis else None
            if at is not None and not sharding.mesh.explicit_axes:
                spec[at] = names
        if any(names is not PartitionSpec.UNCONSTRAINED for names in spec):
            x = jax.lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec(*spec)))
    return x


def _map(function: Callable, count: int, *arguments: object) -> tuple[Array, CallSummary]:
    """Runs `function` under `vmap` over `count` leading axes. An array that has size 1 there is not mapped."""
    if not count:
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)

    def inner(*arrays: Array) -> tuple[Array, CallSummary]:
        return _map(function, count - 1, *jax.tree.unflatten(tree, arrays))

    in_axes = tuple(0 if len(x) > 1 else None for x in leaves)
    return jax.vmap(inner, in_axes)(*(x if len(x) > 1 else x[0] for x in leaves))


def _one_call(attention: Attention, slots: Slots, inputs: Keywords, operands: Operands) -> tuple[Array, CallSummary]:
    axes, weights, common = attention.axes, attention.softmax, inputs | attention.axes.layout.keywords
    if weights.dropout:
        pattern = set(axes.atoms.of(weights.dropout.uniform.digits))
        common |= {"dropout_rate": weights.dropout.rate, "broadcast_dropout": not pattern >= {*axes.batch, *axes.heads}}

    def attend(evaluator: Evaluator) -> tuple[Array, CallSummary]:
        arguments = options.score_options(options.unmasked_scores(attention.masked, evaluator), evaluator)
        arguments |= options.mask_options(attention.masked.conditions, evaluator)
        prepared = prepare_call(**common, **arguments)
        implementation = kernels.kernel_for(common | arguments, lambda **_: prepared)
        rows = low_rows.restore(attention, evaluator, common, low_rows.run(prepared))
        names = [name for name in arguments if name != "scale"]
        names += ["sinks"] * bool(weights.sinks) + ["dropout_rate"] * bool(weights.dropout)
        return _after_softmax(attention, evaluator, rows), CallSummary(implementation, tuple(names))

    try:
        return attend(Evaluator(operands, slots))
    except NotImplementedError:  # A mod may use an operation that kernels lack.
        return attend(Evaluator(operands, slots, builds_arrays=True))


def _after_softmax(attention: Attention, evaluator: Evaluator, rows: RowResults) -> Array:
    """Applies sinks, and whatever else is the same for all of a row's weights, to the output."""
    weights, layout, wide = attention.softmax, attention.axes.layout, accumulation_dtype(attention.dtype)

    def per_row(node: Node) -> Array:
        return evaluator.array(node)[..., 0]

    factors = [per_row(x).astype(wide) for x in weights.factors if x.number is None]
    factors += [1 / per_row(x).astype(wide) for x in weights.divisors if x.number is None]
    if (constant := _constant_factor(weights)) != 1:
        factors.append(jnp.full((1, 1, 1), constant, wide))
    if weights.sinks:
        sink = functools.reduce(jnp.logaddexp, (per_row(x).astype(wide) for x in weights.sinks))
        factors.append(rows.share_beside(sink))

    output = rows.output
    if factors:
        output = output.astype(wide) * layout.broadcast_rows(functools.reduce(jnp.multiply, factors))
    if low_rows.may_give_nan(attention):
        is_nan = rows.row_sum == 0 if weights.is_shifted else jnp.exp(rows.log_sum_exp) == 0
        output = jnp.where(layout.broadcast_rows(is_nan), jnp.nan, output)
    for gate in weights.gates:
        output = jnp.where(layout.broadcast_rows(per_row(gate)), output, 0)
    return output


def _constant_factor(weights: Softmax) -> float:
    """What the weights are multiplied by, apart from the `1 / (1 - rate)` that the kernels apply with dropout."""
    above, below = ([x for x in nodes if x.number is not None] for nodes in (weights.factors, weights.divisors))
    with np.errstate(all="ignore"):
        factor = float(np.prod([np.float64(x.number) for x in above]) / np.prod([np.float64(x.number) for x in below]))
    if not weights.dropout:
        return factor
    factor *= 1 - weights.dropout.rate
    return 1 if abs(factor - 1) <= sum(float(jnp.finfo(x.dtype).eps) for x in above + below) else factor
